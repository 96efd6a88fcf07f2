"""Legs that do not end well."""


def test_a_leg_that_reaches_session_minutes_keeps_its_work_and_spends_one_sleep(lab):
    lab.target(budgets={"session_minutes": 0.15})
    lab.agent("""
        if leg == 1:
            improve(); time.sleep(600)
        say([prompt, open("src/model.py").read()]); ol("stop")
    """)
    id = lab.start()
    assert lab.finish(id)["legs"][0]["ended"] == "limit" and lab.state(id).sleeps == 1
    prompt, model = lab.said(id)[0]
    assert "session_minutes" in prompt and model == "LOSS = 0.5\n"


def test_what_a_failed_leg_was_told_reaches_the_next_and_an_agent_that_keeps_failing_leaves_its_pr_open(lab):
    lab.target()
    lab.agent("""
        say(prompt)
        if leg == 1: improve(); ol("submit")
        elif leg == 3: ol("reply", "It does.")
        else: sys.exit("a bug in the agent")
    """)
    id = lab.finish(lab.start())["id"]
    for question in ("Does it hold?", "And on a GPU?"):
        lab.cli("pr", "comment", id, question)
        status = lab.finish(id, failures=True)
    asked = [("Does it hold?" in prompt, "And on a GPU?" in prompt) for prompt in lab.said(id)[1:]]
    assert asked == [(True, False)] * 2 + [(False, True)] * 3
    assert status["waiting_for"] == "review of its PR" and "It does." in lab.cli("pr", "show", id).stdout
