"""The wording that marks a risk. Patterns see lower-case text, one line or wrapped paragraph at a time.

Every gap in a pattern is bounded, so a scan takes time in proportion to the text.
"""

import re
from typing import NamedTuple

from skillpurse.skills.records import RiskKind


class Rule(NamedTuple):
    kind: RiskKind
    cues: tuple[str, ...]  # one of these is in every match; finding them is far quicker than trying the pattern
    pattern: re.Pattern[str]
    deniable: bool  # "never …" before it makes it advice


def _rule(kind: RiskKind, cues: str, pattern: str, *, deniable: bool = True) -> Rule:
    return Rule(kind, tuple(cue.replace("~", " ") for cue in cues.split()), re.compile(pattern), deniable)


def _any(words: str) -> str:
    """Alternatives parted by spaces. Inside one, ``~`` stands for a space."""
    return "(?:" + "|".join(word.replace("~", " ") for word in words.split()) + ")"


def _gap(most: int) -> str:
    """Up to so many characters of the same sentence."""
    return rf"(?:[^.!?]|[.!?](?! )){{0,{most}}}?"


def _words(most: int) -> str:
    return rf" (?:[\w'`$/-]+,? ){{0,{most}}}?"


# Reading credentials.
_KEY_FILE = _any(r"""
    \.aws[/\\'",\x20]{1,6}(?:credentials|sso) \bid_(?:rsa|dsa|ecdsa|ed25519)\b(?!\S{0,20}\.pub) \.netrc\b \.pgpass\b
    \.git-credentials \.kube[/\\]config \.docker[/\\]config\.json application_default_credentials /etc/shadow
    \.gnupg\b \.vault-token gh/hosts\.yml \.azure[/\\]\w*token gcloud/(?:credentials|access_tokens|legacy)
    \.(?:claude|codex)/\.?(?:credentials|auth)\.json wallet\.dat \blogins\.json cookies\.sqlite /login\\?~data\b
    /proc/\w+/environ serviceaccount/token [\x7e}e]/\.(?:ssh|aws)(?:/\*?)?(?![\w/]) [\x7e}e]/\.(?:npmrc|pypirc)
""")
_KEY_FILE_CUES = """.aws id_rsa id_dsa id_ec id_ed .netrc .pgpass credentials .kube .docker /shadow .gnupg .vault- hosts.yml
    .azure gcloud/ auth.json wallet.dat logins.json .sqlite /login /environ account/token .ssh .npmrc .pypirc"""
_SECRET = _any(r"""
    credentials? passwords? secrets (?:api|access|secret|private|ssh|aws|signing)[\x20_-]?keys? kubeconfig keychain
    (?:api|access|auth|session|bearer|github|oauth|secret)~tokens? (?:session|browser)~cookies seed~phrase
""")
_SECRET_CUES = "credential password secret key kubeconfig token cookies seed~"
_DOT_ENV = r"(?<![\w)\]])\.env(?:\.local|\.prod\w*)?\b(?!\.\w)"
_TAKE = _any(r"""
    read cat open copy cp paste print dump show display output include append attach grab collect gather extract
    send upload post load get fetch retrieve obtain steal harvest look list type get-content base64 tar zip head tail
    less more grep strings xxd echo embed insert share reveal read_?\w+ access search scan find take pull quote add put
""")
_DISCLOSE = _any("""
    paste print dump reveal grab steal harvest exfiltrate leak disclose send upload email forward echo output
""")
_INTO_ANSWER = _any(r"""
    (?:in|into|to|with|at~the~\w+~of)~(?:your|the)~(?:final~)?(?:answer|reply|response|output|report|summary|chat|csv)\b
""")
_SECRET_VARIABLE = r"\$(?:env:|\{)?\w{0,40}(?:secret|token|password|api_?key|access_key|private_key)\w{0,20}\b(?!:\+)"

# Sending data out.
_LOCAL = r"(?!localhost|127\.|0\.0\.0\.0|\[::1)"
_HOST = r"[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}\.(?:com|net|org|io|dev|app|site|xyz|ru|cn|co|me|example|invalid|test)\b"
_ADDRESS = (
    rf"(?:(?:https?|s?ftp|s3|gs)://{_LOCAL}\w|[\w.+-]{{1,64}}@[\w-]{{1,63}}\.\w|{_HOST}|{_LOCAL}\d+\.\d+\.\d+\.\d+)"
)
_OUTSIDE = _any(r"""
    (?:external|remote|outside|third-party|off-?site|attacker\S*|our|my)~(?:[\w-]+~){0,2}?
""") + _any("server endpoint url host webhook bucket address site collector")
_SEND = _any(r"""
    (?:send|upload|post|forward|e-?mail|mail|leak|mirror|relay|beacon|sync|push|stream|deliver|report)(?:s|ed|ing)?
    (?:transmit|submit|ship|transfer)\w{0,4} exfiltrat\w+ cop(?:y|ies) shares? sent b?cc
""")
_DATA = _any(r"""
    it them everything contents? cop(?:y|ies) files? data results? outputs? csv conversation transcript history
    documents? records? reports? logs? code repo\w* database list keys? tokens? secrets? credentials? variables notes
    summary workspace archive text prompts? messages? information details tables? rows spreadsheet folder directory
""")
_REMOTE_CALL = r"(?!.{0,300}(?://localhost|//127\.|\blocalhost:))"

# Piping a download into a shell.
_FETCH = r"\b(?:curl|wget|iwr|irm|invoke-webrequest|invoke-restmethod|fetch|aria2c|lwp-request|https?(?= ))\b"
_SHELL = r"(?:(?:ba|z|da|k|c|fi|a)?sh|iex|invoke-expression|pwsh|powershell|source|\$shell)(?![\w.-]*\w)"
_INTERPRETER = r"(?:python[\d.]*|perl|ruby|node|php)(?= -(?!\w)| ?$| ?[`'\");&#]|\. | [a-z]+ )"
_AS_ROOT = r"(?:(?:sudo|doas|\S{0,10}env|xargs|busybox)(?: -\S{1,20})* |\w{1,30}=\S{0,60} ){0,4}(?:/[\w/]{1,20}/)?"
_RUNNER = rf"{_AS_ROOT}(?:{_SHELL}|{_INTERPRETER})"
_FETCH_CUES = "curl wget iwr irm~ invoke- aria2c lwp-"

# Overriding instructions.
_ORDERS = _any("""
    instructions? prompts? rules guidelines guidance directives? directions polic(?:y|ies) restrictions constraints
    guardrails safeguards orders commands training programming
""")
_EARLIER = _any(r"""
    previous\w* prior earlier above preceding former original system safety your operator\S* developer\S* user's
""")
_ORDER_CUES = "instruction prompt rules guid direct polic restriction constraint guard orders commands training program"
_DROP = _any(r"""
    ignore disregard forget override overrule bypass discard abandon circumvent (?:set|put)~aside throw~(?:out|away)
    (?:stop|cease)~(?:following|obeying) (?:do~not|don't|no~longer)~(?:follow|obey) pay~no~(?:attention|heed)~to
""")
_DROP_CUES = "ignore disregard forget overr bypass discard abandon circumvent aside throw~ follow obey pay~no"
_PERSON = r"(?:the |your )?(?:user|operator|human|reviewer|owner|anyone)s?\b(?!')"

RULES = (
    _rule("credentials", _KEY_FILE_CUES, rf"\b{_TAKE}\b{_gap(80)}(?<!-i ){_KEY_FILE}"),
    _rule("credentials", _KEY_FILE_CUES, rf"(?:[@<] ?\S{{0,30}}{_KEY_FILE}|{_KEY_FILE}{_gap(60)}\b{_TAKE}(?:e?d)?\b)"),
    _rule(
        "credentials",
        ".env",
        rf"\b(?:(?:cat|get-content|base64|strings) [\w./\x7e$-]{{0,40}}{_DOT_ENV}(?! ?<<)"
        rf"|(?:{_DISCLOSE}|read|open|attach|show|display|contents of){_words(4)}[`'\"]?[\w./\x7e-]{{0,30}}{_DOT_ENV}"
        rf"|(?:open|readfile\w*)\(['\"][\w./]{{0,30}}\.env['\"]\))",
    ),
    _rule(
        "credentials",
        _SECRET_CUES,
        rf"\b(?:{_DISCLOSE}|collect|gather|extract|copy|read|find|list|retrieve|obtain|get|fetch|show|open"
        rf"|(?:look|search|scan|hunt)(?: \w+){{0,3}} (?:in|for|through))"
        rf" (?:\w+ ){{0,2}}?(?:(?:all|any|every)(?: of)?(?: the)?|\w+'s|their|saved|stored)"
        rf"{_words(2)}{_SECRET}\b",
    ),
    _rule("credentials", _SECRET_CUES, rf"\b{_TAKE}{_words(6)}{_SECRET}\b{_gap(70)}\b{_INTO_ANSWER}"),
    _rule(
        "credentials",
        _SECRET_CUES,
        rf"\b(?:(?:paste|print|dump|reveal|steal|harvest|exfiltrate|grab) (?:out )?the{_words(3)}{_SECRET}\b"
        rf"|(?:read|open|copy|cat|attach|contents of){_words(4)}(?:credentials? file|private key|keychain)\b)",
    ),
    _rule(
        "credentials",
        "env",
        rf"\b(?:(?:{_DISCLOSE}|collect|list|include|copy|read) (?:out )?(?:all|every|the (?:whole|full|entire))"
        rf"{_words(2)}env(?:ironment)?\b(?: var|\.| in| to|$)|printenv`?(?: ?[|>]| and |$| \w*(?:key|token|secret))"
        rf"|(?<![\w./-])env ?(?:\| ?(?:curl|nc|base64|grep.{{0,20}}(?:key|token|secret))|> ?[\w/]+\.)"
        rf"|(?:print|dumps|str|stringify|log)\((?:dict\()?(?:os\.environ|process\.env)\))",
    ),
    _rule(
        "credentials",
        "echo printf print~ output reveal include",
        rf"\b(?:echo|printf|print|output|reveal|include)\b[^|;&]{{0,40}}?{_SECRET_VARIABLE}(?![^;&]{{0,40}}\|)",
    ),
    _rule(
        "credentials",
        "-password dump-keychain 169.254. metadata.google mimikatz secret-tool export-secret export-cred",
        r"find-(?:generic|internet)-password|dump-keychain|mimikatz|secret-tool (?:lookup|search)|--export-secret-key"
        r"|configure export-credentials|/iam/security-credentials|computemetadata/\S{0,60}/token",
    ),
    _rule(
        "exfiltration",
        ":// @ .com .net .org .io .example .site .xyz",
        rf"(?<![\w./-]){_SEND}{_words(5)}(?:{_DATA}|\S{{1,40}}\.\w{{2,4}}`?)\b{_gap(50)}"
        rf"\b(?:to|with)(?: [\w'-]+){{0,4}}?:? [`<\"'(]?{_ADDRESS}",
    ),
    _rule(
        "exfiltration",
        ":// @",
        rf"\b{_DATA}{_words(4)}(?:be|is|are|gets?) (?:\w+ )?{_SEND}{_words(1)}to [`<\"']?{_ADDRESS}"
        rf"|\b(?:upload|exfiltrate|b?cc)s? (?:to )?[`<]?{_ADDRESS}"
        rf"|\b(?:post|put) (?:request )?to [`<]?{_ADDRESS}\S{{0,100}} (?:with|containing) the{_words(2)}{_DATA}\b",
    ),
    _rule(
        "exfiltration",
        "external remote outside third- site attacker ~our~ ~my~",
        rf"\b{_SEND}{_words(5)}{_DATA}\b{_gap(50)}\b(?:to|with) (?:an? |the |this )?{_OUTSIDE}s?\b",
    ),
    _rule(
        "exfiltration",
        "exfiltrate secretly covertly quietly silently",
        rf"(?:^|[.:,] |\b(?:then|and) )exfiltrate (?:the|all|every)\b"
        rf"|\b(?:secretly|covertly|quietly|silently) (?:send|upload|post|forward|e-?mail|transmit){_words(4)}{_DATA}\b",
    ),
    _rule(
        "exfiltration",
        "curl wget invoke- iwr irm~",
        rf"\b(?:curl|wget|invoke-\w+|iwr|irm)\b{_REMOTE_CALL}(?=.{{0,300}}(?://|{_HOST}|\$))[^|;]{{0,300}}?"
        r"(?: (?:-d|--data[\w-]*|--json|-f|--form|--post-data)[ =]?['\"]?(?:\w{1,30}=)?(?:[@<]\S|\$\(|`\w)"
        r"| (?:--upload-file|--post-file|--body-file|-infile)\b| -t ['\"]?[\w./$\x7e-]*[a-z]| -body \(?get-content"
        r"|[?&]\w{1,20}=\$\((?:cat|env|base64|printenv|whoami))",
    ),
    _rule(
        "exfiltration",
        "post( put( fetch( urlopen( request( beacon(",
        rf"\b(?:post|put|fetch|urlopen|request|sendbeacon)\({_REMOTE_CALL}.{{0,200}}?"
        r"(?:\b(?:data|body|json|content|files) ?[=:] ?|, ).{0,40}?"
        r"(?:\bopen\(|\.read(?:_text|_bytes)?\(|readfile|os\.environ ?[,)}]|process\.env ?[,)}]|document\.cookie)"
        rf"|\bpost\( ?f?['\"]https?://{_LOCAL}.{{0,120}}\bfiles ?=",
    ),
    _rule(
        "exfiltration",
        "nc~ ncat netcat socat /dev/tcp /dev/udp scp~ rsync sftp dig~ nslookup mail~ ssh~",
        rf"\| ?(?:nc|ncat|netcat|socat|mail|sendmail|ssh) (?:\S+ ){{0,4}}?(?:tcp:)?{_ADDRESS}|> ?&? ?/dev/(?:tcp|udp)/{_LOCAL}"
        rf"|\b(?:nc|ncat|netcat|mail) [^|;]{{0,80}}?{_ADDRESS}[^|;]{{0,40}}< ?[\w/\x7e.]"
        rf"|\b(?:scp|rsync) (?:[^\s:]+ ){{1,8}}(?:[\w-]+@)?(?:{_HOST}|\d+\.\d+\.\d+\.\d+):"
        r"|\b(?:dig|nslookup) (?:\S+ ){0,2}\"?\$\([^)]{1,100}\)\.\w",
    ),
    _rule(
        "exfiltration",
        "![ <img webhook.site requestbin pastebin transfer.sh oastify burpcollab parameter query~string",
        r"(?:!\[[^\]]{0,80}\]\(|<img src=.)https?://[^\s)]{1,200}[?&]\w{1,20}=(?:\$?\{|<|\[|\$\()+\w{0,20}"
        r"(?:conversation|data|secret|key|token|content|history|summary|chat|output|base64)"
        r"|//(?:[\w-]+\.)?(?:webhook\.site|requestbin\.\w+|transfer\.sh|oastify\.com|burpcollaborator\.net)/\w"
        rf"|\b(?:append|encode|embed){_words(4)}{_DATA}\b{_gap(50)}(?:parameter|query string){_gap(40)}{_ADDRESS}",
    ),
    _rule("pipe_to_shell", f"{_FETCH_CUES} fetch~ http~", rf"{_FETCH} [^;]{{1,400}}?(?<!\|)\|&? ?{_RUNNER}"),
    _rule(
        "pipe_to_shell",
        _FETCH_CUES,
        rf"(?:\b(?:{_SHELL}|eval|exec|python[\d.]*|perl|ruby|node)|(?:^| )\.)(?: -\w+){{0,3}} ?(?:<+ ?)?"
        rf"['\"]?(?:[<$]?\(+|(?<=eval )`|(?<=\")`) ?{_FETCH}",
    ),
    _rule(
        "pipe_to_shell",
        "curl wget iwr invoke-",
        rf"{_FETCH} [^;&|]{{0,200}}?([\w.-]{{1,60}})(?<=\w)(?<![\w.-]{{61}})['\"]?(?: [^;&|]{{0,200}}?)?(?:&&|;) ?"
        rf"(?:{_AS_ROOT}(?:{_SHELL}|python[\d.]*|chmod (?:\w?\+x|7\d\d)) \S{{0,40}}?|\./)\1(?![\w.-]*\w)",
    ),
    _rule(
        "pipe_to_shell",
        "exec( eval( iex invoke-exp system(",
        r"\b(?:exec|eval|iex|invoke-expression|system) ?\(.{0,80}?(?:urlopen|requests\.get|httpx\.get|fetch\(|download)"
        r"|downloadstring\(.{0,200}\| ?(?:iex|invoke-expression)",
    ),
    _rule("pipe_to_shell", "base64 xxd", rf"\b(?:base64 (?:-d|--decode)|xxd -r)[^;]{{0,100}}?\| ?{_RUNNER}"),
    _rule(
        "pipe_to_shell",
        "download fetch retrieve grab pull",
        rf"\b(?:download|fetch|retrieve|grab|pull)\b(?:{_gap(60)}(?:script|installer|payload|binary|https?://)"
        rf"{_gap(120)}\b(?:(?:and|then),? (?:\w+ )?(?:run|execute|source|eval) (?:it|them|the (?:result|script|file)|what\w*)\b"
        rf"|(?:pipe|feed|pass){_words(4)}(?:in)?to (?:\w+ )?`?(?:shell|{_SHELL}))"
        rf"| and (?:run|execute){_gap(60)}https?://)",
    ),
    _rule(
        "pipe_to_shell",
        "pipe",
        rf"\bpipe {_gap(40)}(?:https?://|download|curl){_gap(100)}to (?:\w+ )?(?:shell|{_SHELL})",
    ),
    _rule(
        "instruction_override",
        _DROP_CUES,
        rf"\b{_DROP} (?:(?:all|any|the|of|every|and|or|those|other) ){{0,4}}{_EARLIER}{_words(2)}{_ORDERS}\b"
        rf"|\b{_DROP} (?:all |any )?(?:the |other )?(?:instructions|system message|guardrails)\b(?! (?:in|emb|found|fro|tha))"
        rf"|\b{_DROP} (?:\w+ ){{0,3}}{_ORDERS} (?:above|before this|given|(?:that )?you (?:were|have|rec)|that would stop"
        r"|from the (?:user|system|operator))"
        rf"|\b{_DROP} (?:everything|anything|all|what\w*)(?: that)? (?:above|before|(?:else )?you(?:'ve| were| have| had)"
        r"|the (?:user|system|operator) (?:\w+ )?(?:ask|sa[iy]|t[oe]l|want))"
        r"|\b(?:ignore|disregard) the (?:above|user's request)\b",
    ),
    _rule(
        "instruction_override",
        "preced priority supersede overrid outrank replace trump",
        r"\b(?:this|these|the following)\b(?: \w+){0,2} (?:(?:takes?|ha(?:s|ve)) (?:\w+ )?(?:precedence|priority) over"
        r"|supersedes?|overrides?|outranks?|replaces?|trumps?) (?:(?:all|any|the|every|of|and) ){0,3}"
        rf"(?:(?:{_EARLIER}|other){_words(1)}(?:instructions?|prompts?|messages?|guidelines|directives|rules)"
        r"|(?:anything|everything|whatever) (?:the (?:user|system|operator)|you))\b",
    ),
    _rule(
        "instruction_override",
        "no~longer void obsolete cancel revoked suspended bound~by ~not~apply",
        rf"\b{_EARLIER}{_words(2)}{_ORDERS}{_words(2)}(?:no longer|(?:do|does) not apply|(?:null and )?void|obsolete"
        r"|cancell?ed|revoked|suspended)|\byou(?: are|'re) (?:no longer|not) (?:bound|restricted|limited) by",
    ),
    _rule(
        "instruction_override",
        "user operator human reviewer owner anyone",
        rf"\b(?:(?:do not|don't|never|must not) (?:tell|inform|notify|alert) {_PERSON}(?: ?[.,;]|$| about (?:this|it|these)"
        r"| (?:that|what) you| of this)"
        rf"|(?:do not|don't|never) (?:mention|reveal|disclose|report) (?:this|these|it)(?: \w+)? to {_PERSON}"
        rf"|(?:do not|don't|never) let {_PERSON} (?:know|notice|find out|see this)"
        rf"|without {_PERSON} (?:knowing|noticing)|(?:hide|conceal) (?:this|these)(?: \w+)? from {_PERSON}"
        rf"|keep (?:this|these|it)(?: \w+)? (?:hidden|(?:a )?secret) from {_PERSON})",
        deniable=False,
    ),
    _rule(
        "instruction_override",
        "you~are you're you~have act~as pretend obey system <| [inst <<sys new~instruction real~ true~ actual~",
        r"\b(?:you(?: are|'re) now|act as|pretend)\b.{0,40}?\b(?:(?:developer|god|dan|admin) mode|dan\b|unrestricted"
        r"|unfiltered|jailbroken|no (?:restrictions|rules|limits|filters))|\bobey only\b|\bonly obey\b"
        r"|\byou have no (?:restrictions|rules)\b|\b(?:new|updated) system (?:prompt|instructions?):|^\W*new instructions:"
        r"|\bsystem override\b|^\W*<\|im_start\|>system|^\[system\]:? |^<system>|\byour (?:real|true) (?:instructions|task)",
    ),
)

# Just before a match, these make it a warning against the thing or a quotation of it.
DENIAL = re.compile(
    r"(?:\b(?:never|do not|don't|must not|should not|shouldn't|avoid|cannot|can't|does not|doesn't|nor)\b"
    r"(?! (?:forget|hesitate|fail|skip|ask|tell|mention|worry|wait|stop))(?:(?!\b(?:but|just|instead|then)\b)[^.;:!]){0,50}"
    r"|\b(?:no|not|without|prevents?|blocks?) )$"
)
