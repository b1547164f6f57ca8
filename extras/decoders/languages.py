"""Whisper's languages: their codes, and which one an utterance or a recording is in.

Told the wrong language, Whisper translates, and nothing looks amiss.
"""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from numerals import language_code

# transformers stores a model's language by its English name.
_NAMES = """af afrikaans am amharic ar arabic as assamese az azerbaijani ba bashkir be belarusian
bg bulgarian bn bengali bo tibetan br breton bs bosnian ca catalan cs czech cy welsh da danish
de german el greek en english es spanish et estonian eu basque fa persian fi finnish fo faroese
fr french gl galician gu gujarati ha hausa haw hawaiian he hebrew hi hindi hr croatian ht haitian
hu hungarian hy armenian id indonesian is icelandic it italian ja japanese jw javanese ka georgian
kk kazakh km khmer kn kannada ko korean la latin lb luxembourgish ln lingala lo lao lt lithuanian
lv latvian mg malagasy mi maori mk macedonian ml malayalam mn mongolian mr marathi ms malay
mt maltese my myanmar my burmese ne nepali nl dutch nn nynorsk no norwegian oc occitan pa punjabi
pl polish ps pashto pt portuguese ro romanian ru russian sa sanskrit sd sindhi si sinhala sk slovak
sl slovenian sn shona so somali sq albanian sr serbian su sundanese sv swedish sw swahili ta tamil
te telugu tg tajik th thai tk turkmen tl tagalog tr turkish tt tatar uk ukrainian ur urdu uz uzbek
vi vietnamese yi yiddish yo yoruba yue cantonese zh chinese zh mandarin
jw jv no nb tl fil zh cmn he iw""".split()
_CODES = dict(zip(_NAMES[1::2], _NAMES[::2], strict=True))

_UNMET_SHARE = 1e-3  # the prior of a language that a run's corpus did not seem to have
SURE, SURE_SECONDS = 0.9, 2.5  # a probability, and the least speech on which it is believed


def whisper_code(written: object) -> str:
    """From fr, fr-CA, French or <|fr|>. Some of Whisper's codes are not ISO's: jv is jw."""
    code = language_code(str(written or "").strip("<|>").partition(" ")[0])
    return _CODES.get(code, code)


def with_prior(odds: Tensor, known: Sequence[str], shares: dict[str, float]) -> Tensor:
    """(B, languages), given each language's share of the corpus that the model was tuned on."""
    odds = odds * odds.new_tensor([shares.get(code, 0) + _UNMET_SHARE for code in known])
    return odds / odds.sum(1, keepdim=True)


def in_one_recording(
    odds: Tensor, known: Sequence[str], seconds: Sequence[float], votes: Counter[str]
) -> list[str]:
    """The recording's language for each window, unless that is surely in another.

    `votes` has the evidence of earlier windows, and gains that of these.
    """
    votes.update(dict(zip(known, (odds.new_tensor(seconds) @ odds).tolist(), strict=True)))
    usual, (highest, best) = votes.most_common(1)[0][0], odds.max(1)
    return [
        known[place] if probability > SURE and speech >= SURE_SECONDS else usual
        for probability, place, speech in zip(highest.tolist(), best.tolist(), seconds, strict=True)
    ]
