"""`jaxltl export`: write a stored profile's model for Storm or PRISM."""

import argparse
import shlex
from pathlib import Path

from jaxltl.cli import options

HELP = "write a saved profile's Markov chain for the model checkers Storm and PRISM"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_profile_arguments(parser)
    parser.add_argument(
        "--agent", metavar="NAME", help="export an MDP over this agent's actions, to check its best response"
    )
    parser.add_argument(
        "--format", type=str.lower, choices=("storm", "prism"), default="storm", help="the model checker (%(default)s)"
    )
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", help="the output directory (a new one in DIR/export)")


def main(args: argparse.Namespace) -> int:
    from jaxltl.storage.locking import slugify
    from jaxltl.verify.exact.export import export_model
    from jaxltl.verify.exact.model import find_partially_observing_agents
    from jaxltl.verify.exact.values import compute_exact_values

    run = options.load_run(args)
    config_label, seed = run.resolve_label_and_seed(args.algorithm, args.seed)
    game, profile = run.game, run.profile(config_label, seed)
    agent_index = None if args.agent is None else game.get_agent_index(args.agent)
    model_type = "dtmc" if agent_index is None else "mdp"
    default_name = (
        f"{slugify(config_label)}-{seed}-{model_type}{'' if agent_index is None else agent_index}-{args.format}"
    )
    output_directory = args.out or args.run_directory / "export" / default_name
    export = export_model(game, profile, output_directory, agent=agent_index, format=args.format)
    print(f"wrote {output_directory}: {export.states:,} states and {export.transitions:,} transitions")

    paths = (export.transitions_file, export.labels_file, export.properties_file)
    transitions_path, labels_path, properties_path = (shlex.quote(str(path)) for path in paths)
    print("\nCheck it with")
    if args.format == "storm":
        print(f"  storm --explicit {transitions_path} {labels_path} --prop {properties_path}")
    else:
        imports = f"-importtrans {transitions_path} -importlabels {labels_path}"
        print(f"  prism {imports} {properties_path} -{model_type} -explicit")

    exact_values = compute_exact_values(game, profile)
    print(f"\nand expect, within {exact_values.rounding:g}")
    if agent_index is None:
        for index, name in enumerate(game.agents):
            print(f"  satisfaction_{index}  {exact_values.satisfaction[index]:.6f}  {name}")
    else:
        print(f"  best_response_{agent_index}  {exact_values.best_response[agent_index]:.6f}  {args.agent}")
        if agent_index in find_partially_observing_agents(game):
            print(f"Note: this uses state that is hidden from {args.agent}, so it is only an upper bound.")
    return 0
