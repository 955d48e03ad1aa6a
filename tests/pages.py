"""Opens a page in the browser, and scripts that examine it."""

import contextlib

HOSTILE = '=1+1</script><img src="http://127.0.0.1:9/x" onerror="alert(1)">\x1b[2J & \'é\''
CUT_OFF = """() => [...document.querySelectorAll(".chart text, td, .block b, .legend > *")]
    .filter((each) => {
        const box = each.getBoundingClientRect();
        const frame = each.closest("svg, main").getBoundingClientRect();
        return box.width && getComputedStyle(each).opacity > 0
            && (box.right > frame.right + 2 || box.left < frame.left - 2);
    }).map((each) => each.textContent)"""
# Of each text on the page's own background, by the formula of WCAG 2.
LOWEST_CONTRAST = """() => {
    const light = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const paper = light(getComputedStyle(document.body).backgroundColor);
    const texts = [...document.querySelectorAll(".chart text, p, td, th, a, .block b")];
    return Math.min(...texts.map((each) => {
        const ink = light(getComputedStyle(each)[each.tagName === "text" ? "fill" : "color"]);
        return Math.max(ink, paper) / Math.min(ink, paper);
    }));
}"""
# Words of ordinary length that a narrow place has split over two lines.
BROKEN_WORDS = """() => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const broken = [], range = new Range();
    while (texts.nextNode()) {
        if (texts.currentNode.parentElement.closest("pre, script, .unspaced")) continue;
        const plain = /(?<!\\S)[A-Za-z]{3,}(?=[.,:]?(\\s|$))/g;
        for (const word of texts.currentNode.data.matchAll(plain)) {
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@contextlib.contextmanager
def guarded(browser, allowed, **options):
    """A browser context that fails on any error, dialog, or request that is not `allowed`."""
    trouble = []
    with browser.new_context(**options) as context:
        for event in ("console", "dialog"):
            context.on(event, lambda happening: trouble.append(str(happening)))
        context.on("weberror", lambda happening: trouble.append(str(happening.error)))
        context.on("request", lambda each: allowed(each) or trouble.append(each.url))
        yield context
    assert trouble == []


def opened(page, address, width, **media):
    """The page at that address, once its charts are drawn."""
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(**media)
    page.goto(address)
    page.wait_for_selector("body[data-drawn]", timeout=120_000)
    return page
