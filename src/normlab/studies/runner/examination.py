"""A worker's first look at a user's model: validate it, and inspect it where that helps."""

from normlab.core.errors import ModelFaultError, describe_exception
from normlab.core.records import Issue
from normlab.studies.runner.job import Job
from normlab.studies.runner.resources import memory_limit
from normlab.train.data.corpus import Corpus
from normlab.train.device import free_memory
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.resolved import UserModel
from normlab.train.user_models.validation import find_factory, validate

_LEAKS_AND_OVERFLOWS = ("mask-leaks", "mixes-batch", "norm-mixes-positions", "non-finite")


def examine(job: Job, code: UserCode, corpus: Corpus, device: str) -> UserModel:
    assert job.model.bundle
    memory = free_memory(device) or memory_limit()
    try:
        model = validate(code, job.model.bundle, job.spec, corpus, device, memory)
    except ModelFaultError as error:
        causes = [issue for issue in _findings(job, code) if issue.code in _LEAKS_AND_OVERFLOWS]
        where = "".join(f" `inspect` finds why: {i.message} {i.remedy}" for i in causes[:1])
        raise ModelFaultError(f"{error}{where}") from error
    if not job.inspects:
        return model
    record = model.record.model_copy(update={"findings": _findings(job, code)})
    return model.model_copy(update={"record": record})


def _findings(job: Job, code: UserCode) -> list[Issue]:
    from normlab.inspection.targets import factory_findings  # slow to import

    model = job.spec.model
    try:
        factory = find_factory(code, job.spec, job.vocab)
        return factory_findings(factory, model.context, job.vocab, model.pretrained)
    except Exception as error:  # a model that cannot be traced may train all the same
        message = f"The model could not be inspected. {describe_exception(error)}"
        return [Issue("not-inspected", message, "Try `normlab inspect` on it.", fault=False)]
