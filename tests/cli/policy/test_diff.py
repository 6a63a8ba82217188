from scenes import write


def test_a_widening_exits_1_with_an_example_and_both_rules(reviewer):
    policy = reviewer.file('network.allow = ["git.example.net:22"]\nfilesystem.read = ["README"]')
    facts = reviewer.json("diff", "workspace-write", policy, code=1)
    [wider], [narrower] = facts["wider"], facts["narrower"]
    assert (wider["kind"], wider["target"], wider["certain"]) == ("connect", "git.example.net:22", True)
    assert "off" in wider["old"] and str(policy) in wider["new"]
    assert narrower["target"].endswith("/README") and str(policy) in narrower["new"]


def test_each_mode_is_wider_than_the_one_before_and_not_the_other_way(reviewer):
    for old, new in (("read-only", "workspace-write"), ("workspace-write", "full-access")):
        assert reviewer.run("diff", old, new).returncode == 1
        assert reviewer.run("diff", new, old).returncode == 0


def test_two_copies_of_a_policy_in_the_workspace_do_not_differ(reviewer, scene):
    old, new = (write(scene.ws / name, "version = 1") for name in ("old.toml", "new.toml"))
    done = reviewer.run("diff", old, new)
    assert (done.returncode, done.stdout) == (0, "no change\n")


def test_a_dropped_glob_is_said_to_be_undecidable(reviewer):
    done = reviewer.run("diff", reviewer.file('filesystem.hide = ["**/*.pem"]'), "workspace-write")
    assert done.returncode == 1
    assert "X.pem (undecidable here, so counted as wider)" in done.stdout


def test_a_grant_that_climbs_out_of_the_workspace_is_undecidable(reviewer):
    [wider] = reviewer.json("diff", "workspace-write", reviewer.file('filesystem.read = ["../x"]'), code=1)["wider"]
    assert (wider["kind"], wider["certain"]) == ("read", False)


def test_a_ceilings_stage_counts_in_diff_show_and_explain(reviewer):
    staged = reviewer.file("stage = true")
    under = ["--ceiling", staged]
    assert reviewer.run("diff", staged, "workspace-write").returncode == 1
    assert reviewer.run("diff", staged, "workspace-write", *under).returncode == 0
    assert "stage = true  [a ceiling]" in reviewer.run("show", "workspace-write", *under).stdout
    assert reviewer.json("explain", "workspace-write", "write", "README", *under)["private"]
