"""A release must install, and what release 9d97b10 wrote and promised must keep working in it.

data/run-format-1.tar.gz holds run folders that the release wrote, and data/release-9d97b10.json describes its
interface. Both were made by running that release, and nothing rewrites them. When a test here fails, fix the product.
Tests marked `installs` download packages.
"""

import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from conftest import RELEASED_RUNS, ROOT, schema_of

import jaxskill
import jaxskill.cli
from jaxskill import bundle, cache

RELEASE = json.loads((ROOT / "tests/data/release-9d97b10.json").read_text(encoding="utf-8"))


# Stored runs


def stored_diagnoses():
    with tarfile.open(RELEASED_RUNS) as archive:
        folders = {name.partition("/")[0] for name in archive.getnames() if "/" in name}
    return sorted(folders - {"profile"})


def released_reply(released, name):
    return json.loads((released / f"{name}.json").read_text(encoding="utf-8"))


def as_released(today, then):
    """Today's value without the fields that were added since, so that it can be compared with the released one."""
    if isinstance(today, dict) and isinstance(then, dict):
        return {key: as_released(today[key], then[key]) for key in then if key in today}
    if isinstance(today, list) and isinstance(then, list) and len(today) == len(then):
        return [as_released(*pair) for pair in zip(today, then, strict=True)]
    return today


def without_wording(finding):
    """A finding without its sentences. Each of `evidence.symptoms` is a kind, a colon and that kind's message."""
    facts = {key: value for key, value in finding.items() if key not in ("message", "fix")}
    if symptoms := finding["evidence"].get("symptoms"):
        facts["evidence"] = {**finding["evidence"], "symptoms": [text.partition(":")[0] for text in symptoms]}
    return facts


@pytest.mark.parametrize("name", stored_diagnoses())
def test_a_stored_diagnosis_opens_whole(cli, released, name):
    shutil.copytree(released / name, cli.folder / name)
    then, today = released_reply(released, name), cli("diagnose", name, "--limit", 0)
    expected = [without_wording(finding) for finding in then["findings"]]
    if name == "pmap":  # The release put all 14 compilations down to the shape, which caused only 13.
        del expected[1]["cost"]
        expected[1]["evidence"]["count"] = 13
    if name in ("crash_carry", "slow_training"):  # A line with a lambda belongs to two functions, and either is right.
        for place in (place for one in expected for place in (one["location"], *one["related"])):
            del place["function"]
    assert as_released([without_wording(finding) for finding in today["findings"]], expected) == expected
    for part in ("summary", "program"):
        assert as_released(today[part], then[part]) == then[part]
    assert [gap for gap in today["not_checked"] if "failed" in gap["reason"]] == []


def test_the_stored_diagnoses_show_every_released_kind(released):
    replies = [released_reply(released, name) for name in stored_diagnoses()]
    shown = {finding["kind"] for reply in replies for finding in reply["findings"]}
    assert len(shown) == 16
    assert shown == set(RELEASE["finding_kinds"])


def test_every_released_kind_can_still_be_named(cli, released):
    reply = cli("diagnose", released / "slow_training", "--ignore", ",".join(RELEASE["finding_kinds"]))
    assert reply["findings"] == []


def test_a_stored_profile_gives_the_same_steps_and_ops(cli, released):
    shutil.copytree(released / "profile", cli.folder / "profile")
    then, today = released_reply(released, "profile"), cli("analyze", "profile", "--limit", 0)
    today["ops"] = today["ops"][: len(then["ops"])]  # The released reply is a default one, with only the top ops.
    for part in ("platform", "steps", "ops"):
        assert as_released(today[part], then[part]) == then[part]


# Options


def describe_parameter(parameter):
    """What a caller can rely on in a click option or argument. Whatever is absent, false or empty is left out."""
    facts = parameter.to_info_dict()
    described = {
        "type": facts["type"]["param_type"],
        "flag": facts.get("is_flag"),
        "multiple": facts["multiple"] or facts["nargs"] == -1,
        "required": facts["required"],
        "choices": list(facts["type"].get("choices", ())),
    }
    if parameter.param_type_name == "option":
        described = {"spellings": facts["opts"], "off": facts["secondary_opts"], **described}
    described = {key: value for key, value in described.items() if value}
    described |= {key: facts["type"][key] for key in ("min", "max") if facts["type"].get(key) is not None}
    # Versions of click differ in how they say "no default", and in whether a plain flag defaults to False.
    is_plain_flag = described.get("flag") and not described.get("off")
    if isinstance(facts["default"], (str, int, float)) and not (is_plain_flag and facts["default"] is False):
        described["default"] = facts["default"]
    return described


def describe_parameters(command):
    """A command's options by their longest spelling, and its arguments by their position."""
    assert command in jaxskill.cli.COMMANDS
    parameters = jaxskill.cli.load(command).params
    arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
    named = {f"argument {number}": argument for number, argument in enumerate(arguments, 1)}
    named |= {max(option.opts, key=len): option for option in parameters if option not in arguments}
    return {name: describe_parameter(parameter) for name, parameter in named.items()}


def parameter_changes(then, today):
    for key in ("spellings", "off", "choices"):
        # A parameter that no longer has choices takes any word, so it has lost none.
        still_there = today.get(key, then.get(key, []) if key == "choices" else [])
        if lost := [word for word in then.get(key, []) if word not in still_there]:
            yield f"no longer takes {lost}"
    if today["type"] not in (then["type"], "String"):
        yield f"had the type {then['type']}, and now has {today['type']}"
    for key in ("flag", "default"):
        if today.get(key) != then.get(key):
            yield f"had {key}={then.get(key)!r}, and now has {today.get(key)!r}"
    if then.get("multiple") and not today.get("multiple"):
        yield "can no longer be repeated"
    if today.get("required") and not then.get("required"):
        yield "is now required"
    endless = float("inf")
    if today.get("min", -endless) > then.get("min", -endless) or today.get("max", endless) < then.get("max", endless):
        yield "has a narrower range"


@pytest.mark.parametrize("command", RELEASE["parameters"])
def test_released_options_and_arguments_still_work(command):
    by_name = describe_parameters(command)
    by_spelling = {spelling: option for option in by_name.values() for spelling in option.get("spellings", [])}
    problems, kept = [], []
    for name, then in RELEASE["parameters"][command].items():
        if today := by_spelling.get(name) or by_name.get(name):
            kept.append(today)
            problems += [f"{name} {change}" for change in parameter_changes(then, today)]
        else:
            problems.append(f"{name} is gone")
    added = {name: today for name, today in by_name.items() if today not in kept}
    problems += [f"{name} is new and required" for name, today in added.items() if today.get("required")]
    assert problems == []


@pytest.mark.parametrize(("option", "start"), [("-h", "Usage: "), ("--help", "Usage: "), ("--version", "jaxskill, ")])
def test_help_and_version_print_text(cli, option, start):
    assert subprocess.check_output([*cli.argv, option], env=cli.env, text=True).startswith(start)


# Reply fields


def alternatives(node, definitions):
    """The plain schemas that a value may match, with `$ref`, `anyOf` and `allOf` worked out."""
    if "$ref" in node:
        return alternatives(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in node:
        return [plain for part in node["anyOf"] for plain in alternatives(part, definitions)]
    if "allOf" in node:
        merged = [{"type": "object", "properties": {}, "required": []}]
        for part in node["allOf"]:
            merged = [
                {
                    "type": "object",
                    "properties": first["properties"] | second["properties"],
                    "required": first["required"] + second["required"],
                }
                for first in merged
                for second in alternatives(part, definitions)
            ]
        return merged
    return [node]


def type_names(plain):
    """JSON's names for the types that a schema allows, or the values themselves where it lists them."""
    if "enum" in plain:
        return ["null" if value is None else repr(value) for value in plain["enum"]]
    types = plain.get("type", "any")
    return [types] if isinstance(types, str) else types


def flatten(nodes, definitions, path="", parents=()):
    """Yields (path, types) for everything inside a value that matches one of the schemas in `nodes`.

    In a path, `[]` is an item of a list and `*` is any key of a map. The types are joined by ` | `, and `absent` is
    among them when the field is optional. The names of the definitions play no part, so they are free to change.
    """
    if nodes in parents:  # A type that contains itself has been described further up.
        return
    options = [plain for node in nodes for plain in alternatives(node, definitions)]
    objects = [plain for plain in options if "properties" in plain]
    children = {}
    for plain in options:
        for key, child in plain.get("properties", {}).items():
            is_required = all(key in other["required"] for other in objects)
            children.setdefault((f"{path}.{key}".lstrip("."), is_required), []).append(child)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if plain.get(keyword):
                children.setdefault((path + suffix, True), []).append(plain[keyword])
    for (child_path, is_required), schemas in children.items():
        types = {name for node in schemas for plain in alternatives(node, definitions) for name in type_names(plain)}
        yield child_path, " | ".join(sorted(types) + ([] if is_required else ["absent"]))
        yield from flatten(schemas, definitions, child_path, (*parents, nodes))


def describe_fields(command):
    """The fields of a command's answer, and those of its error."""
    schema = schema_of(command)
    return [dict(flatten([schema[branch]], schema["$defs"])) for branch in ("then", "else")]


def is_compatible(then, today):
    """A field may stop being null or absent, and one of any type may get a type. Nothing else may change."""
    gaps = {"null", "absent"}
    then, today = set(then.split(" | ")), set(today.split(" | "))
    if "any" in then:
        return "absent" in then or "absent" not in today
    if "string" in then:  # Listing the strings that a field can hold changes nothing for a caller.
        then, today = ({"string" if name.startswith("'") else name for name in types} for types in (then, today))
    return today <= then and today - gaps == then - gaps


@pytest.mark.parametrize("command", RELEASE["fields"])
def test_released_fields_keep_their_names_and_types(command):
    released_fields = [RELEASE["fields_of_every_answer"] | RELEASE["fields"][command], RELEASE["fields_of_every_error"]]
    problems = [
        f"{path} was {types}, and is {today.get(path, 'gone')}"
        for then, today in zip(released_fields, describe_fields(command), strict=True)
        for path, types in then.items()
        if path not in today or not is_compatible(types, today[path])
    ]
    assert problems == []


# Exit codes

MISTAKES = {
    "usage": "diagnose --no-such-option",
    "not-found": "run absent.py",
    "bad-type": "array-info f32[8@]",
    "unknown-axis": "array-info f32[8@y] --mesh x=2",
    "uneven-split": "array-info f32[7@x] --mesh x=2",
    "bad-mesh": "array-info f32[8@x] --mesh x=two",
    "bad-python": "run fails.py --python absent/python",
    "bad-out": "run fails.py --out fails.py",
    "not-a-run-folder": "diagnose other",
    "newer-run-format": "diagnose future",
    "folder-in-use": "install-skill other",
    "program-failed": "run fails.py",
    "timeout": "run sleeps.py --timeout 0.5",
}


def check_error(cli, code, *arguments, **options):
    assert cli(*arguments, exit_code=RELEASE["exit_codes"][code], **options)["error"]["code"] == code


@pytest.mark.parametrize("code", MISTAKES)
def test_an_error_keeps_its_code_and_exit_code(cli, code):
    cli.write("fails.py", "raise ValueError")
    cli.write("sleeps.py", "import time; time.sleep(60)")
    cli.write("other/notes.txt", "This folder is neither a run nor a skill.")
    cli.write("future/run.json", '{"format": 1000, "created": 1.0}')
    check_error(cli, code, *MISTAKES[code].split())


def test_an_interpreter_without_jax_exits_3(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    check_error(cli, "no-jax", "devices", "--python", "bare")


@pytest.mark.parametrize(
    ("code", "exception"), [("missing-package", "ModuleNotFoundError(name='jinja2')"), ("internal-error", "KeyError")]
)
def test_a_missing_library_exits_3_and_an_unforeseen_exception_exits_1(cli, released, code, exception):
    broken = cli.write("broken/jinja2.py", f"raise {exception}").parent
    env = {"PYTHONPATH": f"{broken}:{cli.env['PYTHONPATH']}"}
    check_error(cli, code, "diagnose", released / "slow_training", "--html", "page.html", env=env)


def test_an_explained_crash_exits_0_unless_a_gate_trips(cli, released):
    answered = cli("diagnose", released / "crash_exception", exit_code=0)
    gated = cli("diagnose", released / "crash_exception", "--fail-on", "error", exit_code=5)
    assert gated["gate"]["tripped"]
    assert [finding["kind"] for finding in answered["findings"]] == ["crash"]
    assert gated["findings"] == answered["findings"]


def test_every_released_error_code_is_still_documented():
    """Many errors need hardware or a damaged file to provoke, so for those this is the only guard in this file."""
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "references").glob("*.md"))
    assert sorted(set(RELEASE["exit_codes"]) - set(re.findall(r"`([\w-]+)`", manual))) == []


# The Python API


def public_object(dotted_name):
    """The object of a name such as `jaxskill.device.gpus`. Each module on the way must list it in `__all__`."""
    found = jaxskill
    for name in dotted_name.split(".")[1:]:
        assert not inspect.ismodule(found) or name in found.__all__
        found = getattr(found, name)
    return found


def signature_changes(then, today):
    """The ways in which a call that was written for the signature `then` could fail or mean something else today."""
    for position, old in enumerate(then.parameters.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            if old.kind not in [new.kind for new in today.parameters.values()]:
                yield f"{old} is gone"
        elif (new := today.parameters.get(old.name)) is None:
            yield f"{old.name} is gone"
        elif new.kind not in (old.kind, old.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} is now {new.kind.description}"
        elif old.kind != old.KEYWORD_ONLY and list(today.parameters).index(old.name) != position:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and new.default != old.default:
            yield f"{old.name} no longer defaults to {old.default!r}"
    for new in today.parameters.values():
        is_required = new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if is_required and new.name not in then.parameters:
            yield f"{new.name} is new and required"


@pytest.mark.parametrize("name", RELEASE["python_signatures"])
def test_released_functions_and_classes_take_the_same_calls(name):
    then = inspect.signature(eval(f"lambda {RELEASE['python_signatures'][name]}: None"))
    assert list(signature_changes(then, inspect.signature(public_object(name)))) == []


@pytest.mark.parametrize("name", RELEASE["python_settings"])
def test_released_settings_keep_their_defaults(name):
    assert public_object(name) == RELEASE["python_settings"][name]


# The launcher, the bundle, and the real installers

QUIET = {"DO_NOT_TRACK": "1"}
NO_INDEX = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}


def run(*command, env=None, **options):
    env = env or {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env={**env, **QUIET}, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts}


def bare_python(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin" / "python3"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clean repository named jaxskill, holding the working tree as it would be committed."""
    listed = subprocess.run(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("not a git checkout")
    home = tmp_path_factory.mktemp("clone") / "jaxskill"
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / name)
    run("git", "init", "-q", cwd=home)
    run("git", "add", "-A", cwd=home)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "-qm", "snapshot", cwd=home)
    return home


def fresh_machine(cli, skill, *, uv=False):
    """Makes `cli` go through the skill's launcher, on a machine with only a bare Python and an empty cache."""
    python = bare_python(cli.folder / "their python")
    if uv:
        (python.parent / "uv").symlink_to(uv)
    dropped = ("PYTHONPATH", "JAXSKILL_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONDONTWRITEBYTECODE")
    cli.env = {name: value for name, value in cli.env.items() if name not in dropped}
    cli.env.update(PATH=str(python.parent), XDG_CACHE_HOME=str(cli.folder / "their caché"))
    cli.argv = [str(python), str(skill / "scripts" / "run.py")]
    return cli.folder / "their caché" / "jaxskill" / "packages"


def check_main_job(cli, example, **how):
    reply = cli("collect-profile", "--analyze", example, **how)
    # Which op is the slowest in ten short steps depends on the machine's load. Where each op is in the source does not.
    located = {op["location"]["line"] for op in reply["analysis"]["ops"] if op["category"] == "matmul"}
    assert located == {number for number, line in enumerate(Path(example).read_text().splitlines(), 1) if " @ " in line}
    return reply


def test_the_repository_stays_within_the_installer_limits(clone):
    assert len(files(clone)) < 200
    assert sum((clone / name).stat().st_size for name in files(clone)) < 20 << 20
    assert [name for name in files(clone) if name.endswith(("SKILL.md", "metadata.json"))] == ["SKILL.md"]


def test_the_launcher_installs_what_pip_would():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    grouped = {word for _, words in cache.GROUPS.values() for word in words if not word.startswith("-")}
    only_bounds = set(re.findall(r'"(.*?<.*?)"', declared))  # which matter only beside the user's own packages
    assert grouped == set(re.findall(r'"(.*?)"', declared)) - only_bounds


def test_the_marketplace_lists_this_skill():
    manifest = json.loads((ROOT / ".claude-plugin" / "marketplace.json").read_text())
    (plugin,) = manifest["plugins"]
    assert manifest["owner"]["name"]
    assert f"\nname: {plugin['name']}\n" in (ROOT / plugin["source"] / plugin["skills"][0] / "SKILL.md").read_text()


def test_a_bundle_is_complete_and_can_write_itself(cli):
    reply = cli("install-skill", "it's #1/skills")
    home = cli.folder / "it's #1/skills/jaxskill"
    assert cli.folder / reply["path"] == home
    written = files(home)
    assert not [name for name in written if name.startswith("tests") or "__pycache__" in name]
    linked = re.findall(r"(?:references|scripts|examples)/[\w-]+\.(?:md|py)", (home / "SKILL.md").read_text())
    assert linked and set(linked) <= written
    cli.argv, cli.env["PYTHONPATH"] = [sys.executable, str(home / "scripts/run.py"), "--no-install"], ""
    assert [warning["code"] for warning in cli("install-skill", "copy")["warnings"]] == ["skill-name"]
    assert files(cli.folder / "copy") == files(home) == written


def test_an_upgrade_replaces_only_what_the_user_left_alone(cli):
    home = cli.folder / "jaxskill"
    cli("install-skill", home)
    receipt = json.loads((home / bundle.RECEIPT).read_text())
    for name in ("references/dropped.md", "SKILL.md", "../outside"):
        (home / name).write_text("old")
        receipt[name] = bundle._digest(b"old")
    (home / bundle.RECEIPT).write_text(json.dumps(receipt))
    (home / "notes.txt").write_text("mine")
    cli("install-skill", home)
    assert (home / "SKILL.md").read_bytes() == (ROOT / "SKILL.md").read_bytes()
    assert [(home / name).exists() for name in ("references/dropped.md", "notes.txt", "../outside")] == [0, 1, 1]
    (home / "SKILL.md").write_text("edited")
    assert "SKILL.md" in cli("install-skill", home, exit_code=2)["error"]["message"]
    assert (home / "SKILL.md").read_text() == "edited"
    cli("install-skill", "--force", home)
    assert (home / "SKILL.md").read_text() != "edited"


@pytest.mark.parametrize(
    ("folder", "code"), [(".", "folder-in-use"), ("README.md", "bad-out"), ("README.md/a", "bad-out")]
)
def test_a_folder_of_the_users_is_left_alone(cli, folder, code):
    cli.write("README.md", "mine")
    assert cli("install-skill", folder, exit_code=2)["error"]["code"] == code
    assert files(cli.folder) == {"README.md"}


def test_the_launcher_reports_failures_as_json(cli):
    packages = fresh_machine(cli, ROOT)
    assert cli("--no-install", "profile-options", exit_code=3)["error"]["code"] == "missing-package"
    assert cli("profile-options", env={"JAXSKILL_NO_INSTALL": "1"}, exit_code=3)["error"]["code"] == "missing-package"
    assert cli("profile-options", env=NO_INDEX, exit_code=3)["error"]["code"] in ("install-failed", "no-installer")
    assert not [path for path in packages.iterdir() if path.is_dir()]
    cli.argv[1] = str(cli.write("half/scripts/run.py", (ROOT / "scripts/run.py").read_text()))
    assert cli("profile-options", exit_code=3)["error"]["code"] == "incomplete-skill"


def test_the_launcher_installs_nothing_that_is_there_already(cli):
    cli.argv = [sys.executable, str(ROOT / "scripts/run.py")]
    assert cli("profile-options", env={**NO_INDEX, "XDG_CACHE_HOME": str(cli.folder)})["warnings"] == []
    assert not files(cli.folder / "jaxskill" / "packages")


@pytest.mark.installs
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_first_command_on_a_fresh_machine(cli, clone, installer):
    uv = installer == "uv" and (shutil.which("uv") or pytest.skip("uv is not on PATH"))
    before = files(clone)
    packages = fresh_machine(cli, clone, uv=uv)
    theirs = files(cli.folder / "their python")
    first = check_main_job(cli, clone / "examples/train.py", env={"PIP_REQUIRE_VIRTUALENV": "1", "PIP_USER": "1"})
    assert "installed a CPU-only JAX" in json.dumps(first["warnings"])
    assert {path.read_text().strip() for path in packages.rglob("click-*/INSTALLER")} == {installer}
    again = check_main_job(cli, clone / "examples/train.py", env=NO_INDEX)
    assert "installed-packages" not in json.dumps(again["warnings"])
    cli.write("f.py", "def double(x):\n    return 2 * x\n")  # no command may need a group that it does not ask for
    compared = cli("compare", "f.py:double", "f.py:double", "--arg=f32[8]", "--budget=0.2")
    assert compared["numerics"]["verdict"] == "identical"
    assert (files(clone), files(cli.folder / "their python")) == (before, theirs)


@pytest.mark.installs
def test_first_runs_survive_interruption_and_each_other(cli, clone, user_python):
    def heed_interrupts():  # a shell starts background jobs with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    packages = fresh_machine(cli, clone)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        process = cli.start("profile-options", start_new_session=True, preexec_fn=heed_interrupts)
        while not list(packages.glob("*.partial-*/pyvenv.cfg")):
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, number)
        if number == signal.SIGKILL:
            process.communicate()
        else:
            assert cli.finish(process, 4)["error"]["code"] == "interrupted"
    replies = [cli.finish(process) for process in [cli.start("profile-options") for _ in range(3)]]
    assert sum(bool(reply["warnings"]) for reply in replies) == 1
    check_main_job(cli, clone / "examples/train.py", env={"JAXSKILL_PYTHON": user_python})
    assert not list(packages.glob("*.partial-*")) + list(packages.glob("jax-*"))


@pytest.mark.installs
def test_the_real_skill_installer_and_linters(cli, clone, user_python):
    if not shutil.which("npx"):
        pytest.skip("npx is not on PATH")
    shutil.copytree(clone, cli.folder / "jaxskill")
    run("npx", "--yes", "skillmds", "add", "./jaxskill", "-y", "-p", "-a", "claude-code", cwd=cli.folder)
    shutil.rmtree(cli.folder / "jaxskill")
    skill = cli.folder / ".claude/skills/jaxskill"
    run("npx", "--yes", "--package=skillmds", "skillmd", "lint", clone, "--strict", cwd=cli.folder)
    fresh_machine(cli, skill)
    check_main_job(cli, skill / "examples/train.py", env={"JAXSKILL_PYTHON": user_python})


@pytest.mark.installs
def test_the_skill_follows_the_agent_skills_specification(cli, clone):
    validator = shutil.which("agentskills") or pytest.skip("agentskills (skills-ref, Python 3.11+) is not on PATH")
    run(validator, "validate", clone)
    run(validator, "validate", cli.folder / cli("install-skill", "jaxskill")["path"])


@pytest.mark.installs
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_outside_the_checkout(cli, clone, source):
    example = shutil.copy(clone / "examples/train.py", cli.folder)
    cli("install-skill", "expected")
    requirement = f"git+file://{clone}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", cli.folder / "dist", clone)  # by way of the sdist
        (requirement,) = (cli.folder / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", cli.folder / "venv")
    if source == "wheel" and shutil.which("uv"):
        run("uv", "pip", "install", "--quiet", "--python", cli.folder / "venv/bin/python", requirement)
    else:
        run(cli.folder / "venv/bin/pip", "install", "--quiet", "--no-compile", requirement)
    cli.argv = [str(cli.folder / "venv/bin/jaxskill")]
    cli.env.update(PYTHONPATH="", JAXSKILL_PYTHON=str(cli.folder / "venv/bin/python"))
    check_main_job(cli, example)
    if source == "wheel":  # pytest finds the plugin by itself
        cli.write("test_it.py", "import pytest\n@pytest.mark.jaxskill(compiles=0)\ndef test_it(): pass")
        (site,) = cli.folder.glob("venv/lib/*/site-packages")
        run(
            sys.executable, "-m", "pytest", "--strict-markers", cwd=cli.folder, env={**cli.env, "PYTHONPATH": str(site)}
        )
    cli("install-skill", "from-package")
    assert files(cli.folder / "from-package") == files(cli.folder / "expected")
    shutil.rmtree(cli.folder / "venv")


@pytest.mark.installs
@pytest.mark.parametrize(
    "present",
    ["jax==0.5.3 numpy==1.26.4 protobuf==4.25.8", "jax==0.5.3 tensorflow-cpu==2.18.1"],
    ids=["jax", "tensorflow"],
)
def test_installing_moves_none_of_the_users_packages(tmp_path, clone, present):
    if sys.version_info >= (3, 13):
        pytest.skip("these releases have no wheels for this Python")
    python, uv = tmp_path / "venv/bin/python", [sys.executable, "-m", "uv"]
    run(*uv, "venv", "--quiet", "--seed", "--python", sys.executable, tmp_path / "venv")
    run(*uv, "pip", "install", "--quiet", "--python", python, *present.split())
    run(python, "-m", "pip", "install", "--quiet", "--dry-run", "--report", tmp_path / "report.json", clone)
    changed = {
        row["metadata"]["name"].lower() for row in json.loads((tmp_path / "report.json").read_bytes())["install"]
    }
    assert {"jaxskill", "xprof", "nbclient", "py-spy"} <= changed
    assert changed.isdisjoint({"jax", "jaxlib", "numpy", "protobuf", "ml_dtypes", "ml-dtypes"})
    shutil.rmtree(tmp_path / "venv")
