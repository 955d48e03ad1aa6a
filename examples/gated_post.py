"""A placement of your own: post-norm whose branches start almost shut.

normlab run --set 'model.placement=["post", "examples/gated_post.py:GatedPost"]'
"""

from normlab import Placement


class GatedPost(Placement):
    final_norm = False
    learns = {"gate": 0.1}

    def sublayer(self, x, f, norm):
        return norm(x + self.learned["gate"] * f(x))
