"""What the name of a metric tells."""

import difflib
import re

_LOWER_IS_BETTER = re.compile(
    r"\w*loss(es)?|loss\w+|err(or)?s?|cost|perplexity|ppl|r?mse|rmsle|mae|s?mape|[wcet]er|nll|bp[bcd]|kld?|fid|lpips|ece|brier"
    r"|distance|xent|crossentropy|b?ce|l[12]|crps|mase|mpjpe|epe|hd|ade|fde|nme|msle|huber|divergence|regret"
)
_HIGHER_IS_BETTER = re.compile(r"acc(uracy)?|f1|auc|auroc|precision|recall|m?iou|dice|map|bleu|rouge|psnr|ssim|reward")
_INVERTS = {"neg", "negative", "minus", "inv", "inverse"}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())


def direction_of(name: str, cure: str) -> str:
    """The mode for a foreign hook that defaults to "max": "min" if the name suggests a loss or an error."""
    words = _words(name)
    if not any(_LOWER_IS_BETTER.fullmatch(form) for each in words for form in (each, each.rstrip("0123456789"))):
        return "max"
    if _INVERTS & set(words) or any(map(_HIGHER_IS_BETTER.fullmatch, words)):
        raise ValueError(f"The name {name!r} does not tell whether more is better. {cure}")
    return "min"


def is_misspelt(name: str, logged: str) -> bool:
    """Strict, since "val_loss" beside "train_loss", or "loss_d" beside "loss_g", is a metric of its own."""
    typed, known = _words(name), _words(logged)
    if "".join(typed) == "".join(known):
        return True
    differing = [pair for pair in zip(typed, known, strict=False) if pair[0] != pair[1]]
    if len(typed) != len(known) or len(differing) != 1:
        return False
    short, long = sorted(differing[0], key=len)
    is_near = long.startswith(short) or difflib.SequenceMatcher(None, short, long).ratio() >= 0.75
    return len(short) > 1 and len(long) > 2 and (short + long).isalpha() and is_near
