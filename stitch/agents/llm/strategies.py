"""A Coder that only names a strategy, as the recipe `strategy` teaches. The generator writes the file."""

from stitch.agents.llm.panel import Panel
from stitch.agents.llm.prompting import Prompt, Situation
from stitch.agents.state import BuildState
from stitch.llm.replies import BadReply
from stitch.rubrics import outline, strategies
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Code, CodingTask


def ask_for_strategy(panel: Panel, compiler: CompileSession, state: BuildState, situation: Situation) -> Code:
    """The generated file for the strategy that the model names. Raises BadReply if there is no new one."""
    plan, step = situation.plan, situation.step
    known, listed = strategies.options(plan, step), strategies.menu(plan, step)
    current = strategies.name_of(step.strategy, known)
    skill, profile = "task to code", ""
    if situation.us and situation.position:
        skill = "feedback to code"
        profile = outline.profiled(situation.us, step.floor_us, situation.position.bound)
    question = outline.question(outline.Outline.of(plan, step), listed, current, profile)
    answer = panel.chat.ask("coder", [Prompt(skill, step.source, outline.INSTRUCTION, question)], state)
    if (choice := strategies.spelling_in(answer)) == current:
        raise BadReply("it named the strategy that the step has")
    if choice not in known:
        raise BadReply(strategies.refusal(choice, known))
    (code,) = compiler.generate(
        state.current, [CodingTask(source=step.source, strategy=known[choice], why="")]
    )
    return code.model_copy(update={"author": panel.model("coder")})
