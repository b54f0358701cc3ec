from stitch.agents.feedback import Feedback
from stitch.verify import guards


def test_feedback_has_the_figures_and_no_value():
    check = guards.failed(
        "numbers", "the output is wrong", "up", detail="9 times its bound", private="it is 0.25"
    )
    feedback = Feedback.of([check])
    assert "9 times its bound" in feedback.text and "0.25" not in feedback.model_dump_json()
    assert feedback.gist == "the output is wrong" and not Feedback.of([])


def test_the_gist_of_a_compilers_log_is_its_first_error():
    log = 'up.cu(3): warning: unused\nup.cu(9): error: identifier "y" is undefined\nup.cu(12): error: more'
    assert Feedback.of([guards.failed("compile", log)]).gist == 'identifier "y" is undefined'
