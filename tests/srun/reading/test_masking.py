"""The masker, on text alone."""

import pytest

from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secrets import fingerprints
from stepwire.schemas import wire

RANDOM = "Zq8vN3xK7mP2wL9tR4yB6cD1fG5hJ0sA"
BODY = "\n".join([RANDOM * 2] * 3 + ["Zq8v=="])
BEGIN, END = (f"-----{edge} OPENSSH PRIVATE KEY-----" for edge in ("BEGIN", "END"))

# « and » mark what must be masked.
SECRETS = [
    *(f"using «{start}{RANDOM}» now" for start in ("hf_", "ghp_", "sk-", "sk-ant-api03-", "xoxb-", "AIza")),
    f"id «{'AKIA'}IOSFODNN7EXAMPLE»",
    f"«eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}» expired",
    "ConnectionError: postgres://ada:«tulip4242»@db1/runs refused",
    "redis://:«p@ss/w0rd»@cache:6379/0",
    f"git clone https://«{RANDOM}»@example.org/a/b",
    f"GET /o?X-Amz-Date=2026&X-Amz-Signature=«{RANDOM}»&part=2",
    "GET /o?access_token=«abc123xyz»&part=2",
    "https://hooks.slack.com/services/«T01/B02/abcdef»",
    "> Authorization: Basic «YWRhOnR1bGlw»",
    "headers={'Authorization': 'Bearer «opensesame»', 'Accept': '*/*'}",
    "+ curl -H 'X-Api-Key: «opensesame»' -u ada:«tulip» example.org",
    "Cookie: «session=abc; theme=dark»",
    "+ export HF_TOKEN=«opensesame»",
    "+ export 'DB_PASSWORD=«two words»'",
    "+ PGPASSWORD='«it'\\''s»' psql",
    "password: «tulip»",
    "password = «1234»",
    "Namespace(lr=0.1, api_key='«open sesame»', max_tokens=512)",
    "lr=0.1,client_secret=«opensesame»,seed=1",
    '{"apiKey": "«open\\"sesame»", "tokenizer": "gpt2"}',
    '"{\\"password\\": \\"«tulip»\\"}"',
    "train.py --hub-token «opensesame» --lr 3 --db.password=«tulip»",
    "['train.py', '--wandb_api_key', '«opensesame»', '--lr', '3']",
    "os.environ['AWS_SECRET_ACCESS_KEY'] = '«/open+sesame»'",
    "<password>«tulip»</password>",
    "Server=db1;Pwd=«hunter2»;Uid=sa auth=«abc123xyz» token=«opensesame» api_key=«1234567»",
    "API key: «abc123xyz»",
    "token=«s3cr3t» step=3",
    f"+ wandb login «{RANDOM}»",
    "machine example.org login ada password «tulip»",
    "machine example.org\n  login ada\n  password «tulip4242»\n",
    "  wandb_api_key ................... «0f3a9c11d2e8»\n  lr ...... 0.1",
    "| hf_token | «abc123xyz» |\n│ db_password │ «tulip4242» │",
    "+ setenv MY_TOKEN «abc123xyz»",
    "+ aws configure set aws_secret_access_key «wJalr/K7MDENG+bPx»",
    "Using API key «0f3a9c11d2e84b6f» for ada",
    f"logged in with token «{RANDOM}»",
    '    wandb.login(key="«0f3a9c11d2e84b6f»")',
    "get(url, auth=('ada', '«tulip»')); HTTPBasicAuth('ada', '«tulip»')",
    "echo '«tulip»' | docker login -u ada --password-stdin",
    "+ redis-cli -h cache -a «tulip» ping",
    f"{BEGIN}«\n{BODY}\n»{END}\nstep 1",
    f"«{BODY}\n»{END}\nstep 1",
    f'"{BEGIN}«\\n{RANDOM * 2}\\n»{END}"',
    f"\x1b[33mapi_key\x1b[0m=\x1b[32m'«open»\x1b[1m«sesame»'\x1b[0m «hf_Zq8v»\x1b[0m«{RANDOM}»",
]
ORDINARY = [
    "step 10 tokens=4096 tokens/s=1.2e5 max_tokens=512 num_tokens: 123456789012 ms/token: 0.512345",
    "tokenizer=meta-llama/Llama-3.1-8B tokenizer_path: /data/tok3nizer TOKENIZERS_PARALLELISM=false",
    'eos_token=<|endoftext|> pad_token=\'[PAD]\' "bos_token": "<s>" eos_token_id=128001 --eos_token END1234',
    "key=model.layers.0.weight cache_key=a1b2c3d4e5 sort_key: loss, metric_key='eval_loss' KeyError: 'lr'",
    "Missing key(s) in state_dict: layer1.weight; Unexpected token: identifier; token=42 token='hello'",
    "forward pass: 12.5ms, backward_pass=0.3, pass@1=0.61 passed=12 PASS: test_login bypass=always",
    "hub_token=None use_auth_token=True push_to_hub_token=<PUSH_TO_HUB_TOKEN> --token --verbose",
    "    login(token=args.hf_token, password=os.environ['PW'], api_key=api_key)",
    "TOKEN_FILE=/home/ada/.token PWD=/home/ada SSH_AUTH_SOCK=/tmp/agent author: Ada1815",
    "NoCredentialsError: Unable to locate credentials: check your profile",
    "http://n1:29500/a@b ssh://git@example.org:22/x tcp://10.0.0.1:1234 task-0123456789abcdefghijklmn",
    "pwd: /home/ada1815 auth=none sos_token=start",
    "commit 0f3a9c11d2e84b6f9a7c5d1e2b3f4a5c6d7e8f90 hf_hub_download_with_many_retries",
    "password authentication failed; HF_TOKEN not set; API key expired 2026-12-31; token 2026-12-31T10",
    "  eos_token ........ token12345\n  hf_token ........ None\n| api_key | required |",
    "reading secret config2.yaml, credentials /home/ada1815/x, key layer1_weight_2_bias, token embedding2",
    "loss_per_token=2.3456789 time_to_first_token=12.5ms per_token: enabled_always",
]


@pytest.mark.parametrize("marked", SECRETS)
def test_a_secret_is_masked_and_nothing_else(marked):
    parts = marked.replace("»", "«").split("«")
    starred = ("".join(c if c == "\n" or n % 2 == 0 else "*" for c in part) for n, part in enumerate(parts))
    text, masked, more = "".join(parts), "".join(starred), "\nstep 1" * 200
    assert Masker().text(text) == masked
    assert Masker().text(text + more) == masked + more  # long text is searched in another way


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_text_stays(line):
    assert Masker().text(line) == line


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("WANDB_API_KEY", "0f3a9c11d2e84b6f", "run-0f3a9c11d2e84b6f-2"),
        ("MY_KEY", "just some words", "with just some words."),
        ("DB_PASS", "tulip", "as ada/tulip"),
        ("DB_PASSWORD", "a b&c/d+e", "url a%20b%26c%2Fd%2Be"),
        ("DATABASE_URL", "postgres://ada:tulip4242@db1/runs", "tried tulip4242"),
        ("GCP_CREDENTIALS", f'{{"type": "user",\n"id": "{RANDOM}"}}', f"as {RANDOM}"),
    ],
)
def test_a_variables_value_is_recognised_by_its_fingerprint(name, value, printed):
    privacy = fingerprints({name.encode(): value.encode()})
    masked = Masker([privacy]).text(printed)
    assert "*****" in masked and masked[:2] == printed[:2] and len(masked) == len(printed)
    assert Masker().text(printed) == printed
    assert masked.count("*") and printed[masked.index("*") :][:5].encode() not in wire.pack(privacy)


def test_a_commands_secrets_are_fingerprinted():
    words = [b"env", b"A_TOKEN=firstone", b"train", b"--password", b"secondone", b"--name", b"thirdone"]
    assert (
        Masker([fingerprints({}, words)]).text("firstone secondone thirdone") == "******** ********* thirdone"
    )


def test_ordinary_variables_have_no_fingerprints():
    variables = {
        b"MAX_TOKENS": b"1000000",
        b"EOS_TOKEN": b"<|endoftext|>",
        b"TOKENIZER": b"llama-3",
        b"USE_AUTH_TOKEN": b"true",
        b"GOOGLE_APPLICATION_CREDENTIALS": b"/home/ada/key.json",
        b"PWD": b"/home",
        b"OLDPWD": b"/scratch",
    }
    assert not fingerprints(variables).secrets
