"""The verdict figure stays readable as the number of agents grows."""

from types import SimpleNamespace

import pytest

from jaxltl.reporting.figures import draw_verdicts


@pytest.mark.parametrize("num_agents", [2, 23])
def test_verdict_panels_are_at_least_one_inch_wide(num_agents):
    goals = {f"agent_{index}": SimpleNamespace(formula="F home", threshold=0.9) for index in range(num_agents)}
    configs = [SimpleNamespace(name="ippo", verified_records=[])]
    figure = draw_verdicts(SimpleNamespace(full_information=False, goals=goals, configs=configs))
    figure.get_layout_engine().execute(figure)
    assert len(figure.axes) == num_agents
    assert min(axes.get_position().width for axes in figure.axes) * figure.get_figwidth() > 1
