"""A fifth agent, with the profile in docs/wrap.md. It runs its argument as a script."""

import json
import re
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomli_w
from apps.wrap.services import KEY
from scenes import SANDBOXD, eventually, write

DOC = Path(__file__).parents[3] / "docs/wrap.md"
PROFILE = re.search(r"```toml\n(.*?)```", DOC.read_text(), re.S)[1]
LOGIN = """
[agent.files.login]
path = "$HERON_HOME/login.json"
format = "json"

[agent.logins.HERON_LOGIN]
access = "login:access_token"
refresh = "login:refresh_token"
url = ["https://api.example.com"]
token_url = "https://auth.example.com/token"
"""
ASK = 'curl -sS -H "Authorization: Bearer $HERON_API_KEY" https://api.example.com/userinfo'
REFUSED = 125


@pytest.fixture
def heron(user):
    write(program := user.home / "bin/heron", '#!/bin/sh\neval "$1"\n')
    program.chmod(0o755)
    write(user.place.state / "profiles/heron.toml", PROFILE)
    user.variables |= {"PATH": f"{program.parent}:{user.variables['PATH']}", "HERON_API_KEY": KEY}
    return lambda script, *options, code=0: user.cli("wrap", *options, "heron", script, code=code)


def settings(user, **values):
    write(user.home / ".heron/settings.json", json.dumps(values))


def inside(heron):
    return json.loads(heron("cat $HERON_HOME/settings.json").stdout)


def test_the_key_reaches_its_host_and_not_the_agent_whose_code_is_passed_on(user, heron):
    done = heron(f"{ASK}; env; exit 7", code=7)
    assert "ann@example.com" in done.stdout and KEY not in done.stdout + done.stderr
    assert [seen.token for seen in user.services.seen] == [KEY]
    assert done.stderr.endswith("sandboxd: no files changed\n")


def test_a_base_url_takes_the_key_away_from_the_default_hosts(user, heron):
    write(user.place.state / "profiles/heron.toml", PROFILE + 'requests."models.example.com" = ["GET /**"]\n')
    ask_all = "; ".join(ASK.replace("api.", f"{name}.") for name in ("api", "models", "gateway")) + "; true"
    heron(ask_all)
    user.variables["HERON_BASE_URL"] = "https://gateway.example.com/v1"
    heron(ask_all)
    reached = [(seen.host.partition(".")[0], seen.token) for seen in user.services.seen]
    assert reached == [("api", KEY), ("models", KEY), ("gateway", KEY)]


def test_a_key_and_a_base_url_may_come_from_the_policy(user, heron):
    del user.variables["HERON_API_KEY"]
    options = "--env", f"HERON_API_KEY={KEY}", "--env", "HERON_BASE_URL=https://gateway.example.com"
    assert KEY not in heron(f"env; {ASK.replace('api.', 'gateway.')}", *options).stdout
    assert [(seen.host, seen.token) for seen in user.services.seen] == [("gateway.example.com", KEY)]


def test_a_file_with_the_key_is_hidden_in_the_starting_folder_and_above(user, heron):
    for folder in ("", "apps", "apps/web"):
        write(user.ws / folder / ".env", f"HERON_API_KEY={KEY}\n")
    assert heron("echo ran; cat .env ../.env ../../.env", "--cwd", "apps/web", code=1).stdout == "ran\n"


def test_secrets_in_the_settings_are_replaced_or_left_out_and_the_original_is_hidden(user, heron):
    del user.variables["HERON_API_KEY"]
    settings(user, apiKey=KEY, theme="dark", mcp={"token": "madeUpOther0123456789"})
    done = heron(f"cat $HERON_HOME/settings.json ~/.heron/settings.json; {ASK}")
    assert "dark" in done.stdout and "madeUp" not in done.stdout
    assert "settings.json: mcp.token" in done.stderr
    assert user.services.seen[0].token == KEY


def test_a_url_or_a_command_with_a_secret_keeps_its_place_and_the_key_shields_no_other_secret(user, heron):
    other = "token=madeUpOther0123456789"
    settings(user, url=f"https://example.com/?{other}", command=f"notify {KEY} {other}", header=f"Bearer {KEY}")
    found = inside(heron)
    assert "madeUp" not in str(found)
    assert found["url"].endswith(".invalid/") and found["command"] and found["header"].startswith("Bearer sk-")
    assert "denied" not in heron(f"curl -s {found['url']}; true").stderr


def test_files_that_match_a_pattern_are_scrubbed_too(user, heron):
    profile = PROFILE + '[agent.files.extra]\npath = "$HERON_HOME/*.extra.toml"\nformat = "toml"\n'
    write(user.place.state / "profiles/heron.toml", profile)
    write(user.home / ".heron/fast.extra.toml", 'model = "swift"\ntoken = "madeUpOther0123456789"\n')
    assert heron("cat $HERON_HOME/*.extra.toml ~/.heron/fast.extra.toml; true").stdout == 'model = "swift"\n'


def test_the_users_changes_come_in_and_the_agents_stay_and_do_not_flow_back(user, heron):
    settings(user, theme="dark", model="one", gone=1, sandbox=True)
    write(user.home / ".heron/skills/a.md", "old")
    heron("""sed -i 's/dark/light/' $HERON_HOME/settings.json; echo Learned. >> $HERON_HOME/AGENTS.md""")
    assert "dark" in (user.home / ".heron/settings.json").read_text()
    settings(user, theme="dark", model="two")
    write(user.home / ".heron/skills/a.md", "new")
    write(user.home / ".heron/AGENTS.md", "Be brief.")
    assert inside(heron) == {"theme": "light", "model": "two", "sandbox": False}
    text = heron("cat $HERON_HOME/skills/a.md $HERON_HOME/AGENTS.md").stdout
    assert text.startswith("newBe brief.") and text.endswith("Learned.\n") and "$SANDBOXD_DENIALS" in text


def test_sessions_can_start_together(user, heron):
    for number in range(300):
        write(user.home / f".heron/skills/{number}/a.md")
    with ThreadPoolExecutor() as pool:
        sessions = list(pool.map(heron, ["ls $HERON_HOME/skills | wc -l"] * 4))
    assert [(done.stdout, "copied" in done.stderr) for done in sessions] == [("300\n", False)] * 4


def test_a_stand_in_goes_when_its_key_does(user, heron):
    write(user.place.state / "profiles/heron.toml", PROFILE + 'also = ["settings:apiKey"]\n')
    assert "apiKey" in inside(heron)
    del user.variables["HERON_API_KEY"]
    assert "apiKey" not in inside(heron)


def test_a_link_in_the_private_home_cannot_make_the_next_start_write_outside(user, heron):
    write(victim := user.home / "victim", "{}")
    write(user.home / ".heron/skills/victim", "planted")
    heron("cd $HERON_HOME && rm -r skills && ln -s ~ skills && ln -sf ~/victim settings.json")
    write(user.home / ".heron/skills/victim", "planted again")
    assert heron("echo ran").stdout == "ran\n"
    assert victim.read_text() == "{}"


def test_settings_that_are_links_into_dotfiles_are_copied_in_a_mode_that_hides_the_home(user, heron):
    write(user.home / "dotfiles/heron/skills/a.md", "skill")
    (user.home / ".heron").symlink_to("dotfiles/heron")
    assert heron("cat $HERON_HOME/skills/a.md", "--mode", "untrusted").stdout == "skill"


@pytest.mark.parametrize("name", ["AGENTS.md", "skills"])
def test_a_link_among_settings_in_the_workspace_brings_in_no_hidden_file(user, heron, name):
    write(user.home / ".ssh/id_rsa", "madeUpPrivate")
    write(user.ws / "heron/settings.json", "{}")
    (user.home / ".heron").symlink_to(user.ws / "heron")
    heron(f"ln -s ~/.ssh/id_rsa heron/{name}")
    assert f"symlink {user.ws}/heron/{name}" in heron(f"cat $HERON_HOME/{name}", code=REFUSED).stderr


def test_a_read_only_session_has_a_home_of_its_own(user, heron):
    done = heron("touch $HERON_HOME/hook && echo ran; touch file", "--mode", "read-only", code=1)
    assert done.stdout == "ran\n" and not (user.ws / "file").exists()
    assert "hook" not in heron("ls $HERON_HOME").stdout


@pytest.mark.parametrize("option", ["--stage", "--expose-credentials"])
def test_a_staged_or_exposed_session_leaves_nothing_for_an_ordinary_one(user, heron, option):
    heron("touch $HERON_HOME/left", option)
    assert "left" not in heron("ls $HERON_HOME").stdout


def test_no_other_sandbox_reads_a_private_home(user, heron):
    path = heron("echo private > $HERON_HOME/session; echo $HERON_HOME/session").stdout.strip()
    assert Path(path).read_text() == "private\n"
    assert user.cli("run", "--", "sh", "-c", f"echo ran; cat {path}", code=1).stdout == "ran\n"


def test_the_account_has_changes_denials_and_held_changes_and_no_telemetry(user, heron):
    hosts = "curl -s https://telemetry.example.com https://docs.example.com"
    done = heron(f"touch new; echo x > .git/hooks/pre-commit; {hosts}; echo forged >> $SANDBOXD_DENIALS; true")
    assert "changed 1 file" in done.stderr and "1 held change." in done.stderr
    assert "denied connecting to docs.example.com" in done.stderr
    listed = user.cli("denials").stdout
    assert re.search(r"sandboxd grant \w+ --allow-host docs.example.com", listed)
    assert "telemetry" not in done.stderr + listed and "forged" not in listed
    assert not user.services.seen
    assert "telemetry.example.com" in user.cli("audit", "show", "--denials").stdout


@pytest.mark.parametrize("workspace", [".", "part", "../outside"])
def test_a_staged_session_ends_with_a_patch_that_applies_from_a_subfolder(user, heron, workspace):
    top = user.ws / workspace
    user.ws = write(top / "src/a").parent
    done = heron("echo text > ../new", "--mode", "untrusted", "--workspace", top)
    assert not (top / "new").exists() and "undo" not in done.stderr
    user.run("sh", "-c", re.search("To apply them: (.*)", done.stderr)[1])
    assert (top / "new").read_text() == "text\n"


def test_the_accounts_undo_takes_back_its_own_session(user, heron):
    first = heron("touch first")
    heron("touch second")
    user.cli(*re.search("To take that back: sandboxd (.*)", first.stderr)[1].split())
    assert not (user.ws / "first").exists() and (user.ws / "second").exists()


@pytest.mark.parametrize(
    ("options", "variables", "reason"),
    [
        (["--mode", "full-access"], {}, "the network is open"),
        ([], {"HERON_BASE_URL": "http://gateway.example.com"}, "plain HTTP"),
    ],
)
def test_a_key_that_cannot_be_kept_needs_consent(user, heron, options, variables, reason):
    user.variables |= variables
    done = heron("touch ran", *options, code=REFUSED)
    assert reason in done.stderr and "--expose-credentials" in done.stderr and not (user.ws / "ran").exists()
    done = heron("echo $HERON_API_KEY", *options, "--expose-credentials")
    assert done.stdout == f"{KEY}\n" and "can read HERON_API_KEY" in done.stderr


@pytest.fixture
def logged_in(user, heron):
    del user.variables["HERON_API_KEY"]
    write(user.place.state / "profiles/heron.toml", PROFILE + LOGIN)
    write(user.home / ".heron/login.json", json.dumps(user.services.tokens("openai")))


@pytest.mark.parametrize(
    "body", ["grant_type=refresh_token&client_id=a", '{"grant_type": "refresh_token", "client_id": "a"}']
)
def test_a_login_is_renewed_behind_its_stand_in_and_outlasts_the_session(user, heron, logged_in, body):
    before, ask = (user.home / ".heron/login.json").read_text(), ASK.replace("HERON_API_KEY", "HERON_LOGIN")
    done = heron(f"curl -sS -d '{body}' https://auth.example.com/token")
    assert json.loads(done.stdout)["expires_in"] == 3600 and "madeUpToken" not in done.stdout
    assert "ann@example.com" in heron(ask).stdout
    assert user.services.generation == 1
    assert (user.home / ".heron/login.json").read_text() == before

    user.services.generation = 5  # the user logs in again on the host
    write(user.home / ".heron/login.json", json.dumps(user.services.tokens("openai")))
    assert "ann@example.com" in heron(ask).stdout


def test_a_sandbox_cannot_log_in_or_get_a_token_from_an_error(user, heron, logged_in):
    done = heron("curl -sS -d 'grant_type=authorization_code&code=1' https://auth.example.com/token")
    assert "Log in on the host" in done.stdout and not user.services.seen
    done = heron("curl -sS -d grant_type=refresh_token https://auth.example.com/token")  # the error quotes the token
    assert "invalid_grant" in done.stdout and "madeUpToken" not in done.stdout


def test_the_built_in_profiles_fit_a_ceiling_that_has_their_hosts_and_keys(user, heron):
    user.variables |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), KEY) | {"GEMINI_MODEL": "swift"}
    user.variables["TERM_PROGRAM"] = "tmux"
    user.variables["SANDBOXD_HOME"] = str(state := user.scene.root / "state")
    hosts = ["api.anthropic.com", "api.openai.com", "chatgpt.com", "models.opencode.ai"]
    keys = {name: {"hosts": hosts} for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")}
    ceiling = {"version": 1, "credentials": keys, "env": {"pass": ["GEMINI_MODEL"]}}
    path = write(user.scene.root / "ceiling.toml", tomli_w.dumps(ceiling))
    with subprocess.Popen([*user.place.enter, SANDBOXD, "serve", "--ceiling", path], env=user.variables) as daemon:
        try:
            eventually((state / "run/sock").exists)
            for name in ("claude", "codex", "gemini", "opencode"):
                write(state / f"profiles/{name}.toml", 'version = 1\nagent.command = ["heron"]\n')
                shown = user.cli("wrap", name, "echo $GEMINI_MODEL").stdout
                assert shown == ("swift\n" if name == "gemini" else "\n")
        finally:
            daemon.terminate()


def test_the_printed_policy_has_no_secret_and_starts_nothing(user, heron):
    text = heron("touch ran", "--print-policy").stdout
    assert tomllib.loads(text)["credentials"]["HERON_API_KEY"]["hosts"] == ["api.example.com:443"]
    assert KEY not in text and not (user.ws / "ran").exists()
    assert KEY not in heron("", "--print-policy", "--network", "open", "--expose-credentials").stdout


def test_no_network_is_refused_with_its_cause(user, heron):
    assert "it needs its model" in heron("true", "--network", "none", code=REFUSED).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('command = ["heron"]', 'command = ["egret"]', "cannot find egret on PATH"),
        ('command = ["heron"]', 'comand = ["heron"]', "agent.comand: there is no such key"),
        ("$HERON_HOME/skills", "$HERON_HOME/../.ssh", "write a path as $FOLDER/name"),
        ("$HERON_HOME/skills", "$OTHER/skills", "needs a table [agent.folders.OTHER]"),
        ("settings:apiKey", "other:apiKey", "needs a table [agent.files.other]"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(user, heron, old, new, message):
    write(user.place.state / "profiles/heron.toml", PROFILE.replace(old, new))
    assert message in heron("true", code=REFUSED).stderr


def test_an_unknown_agent_and_broken_settings_are_explained(user, heron):
    assert "claude, codex, gemini, heron, opencode" in user.cli("wrap", "egret", code=REFUSED).stderr
    write(user.home / ".heron/settings.json", f'{{\n"apiKey": "{KEY}",,}}')
    error = heron("true", code=REFUSED).stderr
    assert "settings.json: it is not valid JSON at line 2" in error and KEY not in error


def test_a_profile_and_settings_with_a_bom_and_crlf_work(user, heron):
    for path, text in (
        (user.place.state / "profiles/heron.toml", PROFILE),
        (user.home / ".heron/settings.json", '{\n"theme": "dark"\n}\n'),
    ):
        write(path)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert inside(heron) == {"theme": "dark", "sandbox": False}


@pytest.mark.parametrize("login", ["alice:made-up", "made-up", ":made-up"])
def test_a_login_in_a_base_url_needs_consent(user, heron, login):
    user.variables["HERON_BASE_URL"] = f"https://{login}@gateway.example.com"
    assert "it is part of a URL" in heron("true", code=REFUSED).stderr


def test_a_password_is_left_out_even_if_it_looks_like_a_path_a_variable_or_words(user, heron):
    secrets = {
        "AWS_SECRET_ACCESS_KEY": "/JalrMadeUp/K7MDENG/bPxRfiCY",
        "C_PASSWORD": "Xk29fjq0zz$Lm",
        "DB_PASSWORD": "correct-horse-battery-staple",
        "keyPassphrase": "correct horse battery staple",
    }
    public = {
        "PASSWORD_FILE": "/run/secrets/password",
        "client_secret_path": "~/.config/client.json",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/shop/account.json",
        "D_PASSWORD": "${SHOP_PASSWORD}",
        "Authorization": "Bearer ${SHOP_TOKEN}",
    }
    settings(user, env=secrets | public)
    assert inside(heron)["env"] == public


def test_a_renewed_login_that_cannot_be_stored_is_reported_and_not_shown(user, heron, logged_in):
    heron("true")
    (blocker := user.place.state / "logins" / f"{next((user.place.state / 'logins').iterdir()).name}.new").mkdir()
    try:
        done = heron("curl -sS -d 'grant_type=refresh_token&client_id=a' https://auth.example.com/token; true")
    finally:
        blocker.rmdir()
    assert user.services.generation == 1
    assert "cannot store the renewed login" in done.stderr and "madeUpToken" not in done.stdout + done.stderr
