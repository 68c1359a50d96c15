"""`jaxltl play`: one episode of a saved profile, or a pair that shows a deviation, as a GIF or a timeline."""

import argparse
from pathlib import Path

from jaxltl.cli import options
from jaxltl.errors import UsageError
from jaxltl.utils.files import write_atomically

HELP = "draw an episode of a saved profile, or a pair that shows a deviation, as a GIF or a timeline"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_profile_arguments(parser)
    parser.add_argument("--deviation", metavar="AGENT", help="draw a pair of episodes: without and with its deviation")
    parser.add_argument("--episode", type=int, default=0, metavar="N", help="the seed of the episodes (%(default)s)")
    parser.add_argument(
        "--frames", type=int, default=300, metavar="N", help="skip steps to stay within N frames (%(default)s)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a new .gif, or a .png, .pdf or .svg for a timeline (in DIR, named after the profile and the episode)",
    )


def main(args: argparse.Namespace) -> int:
    import jax

    from jaxltl.cli.counterexamples import describe_deviation, load_or_compute_deviation
    from jaxltl.reporting import animation, timeline
    from jaxltl.storage.locking import slugify
    from jaxltl.verify.counterexample import find_counterexample, resolve_player
    from jaxltl.verify.episode_recording import record_episode

    if not 0 <= args.episode < 2**32:
        raise UsageError(f"--episode is {args.episode}; expected a seed from 0 to {2**32 - 1}")
    animation.check_frame_limit(args.frames)
    run = options.load_run(args)
    config_label, seed = run.resolve_label_and_seed(args.algorithm, args.seed)
    game, has_render = run.game, hasattr(run.game.env, "render")
    default_name = f"{slugify(config_label)}-{seed}-episode-{args.episode}"
    player = None if args.deviation is None else resolve_player(game, args.deviation)
    default_name += "" if player is None else f"-deviation-{slugify(player)}"
    output_path = args.out or args.run_directory / f"{default_name}.{'gif' if has_render else 'png'}"
    if (suffix := output_path.suffix.lower()) not in timeline.TIMELINE_SUFFIXES:
        raise UsageError(f"--out is {output_path}; expected a file name that ends in .gif, .png, .pdf or .svg")
    options.check_output_file(output_path)

    title, profile = f"{run.plan.task.name}: {config_label}, seed {seed}", run.profile(config_label, seed)
    key, is_animated = jax.random.key(args.episode), has_render and suffix == ".gif"
    if player is None:
        episode = record_episode(game, profile, key)
        if is_animated:
            content = animation.animate_episode(game, episode, title, args.frames)
        else:
            content = timeline.encode_timeline(timeline.draw_episode_timeline(game, episode, title), suffix)
        lines = [f"{title}, episode {args.episode}, ended on step {episode.num_steps}"]
        lines += [f"  {agent}: {'satisfied' if holds else 'violated'}" for agent, holds in episode.satisfied.items()]
    else:
        deviation = load_or_compute_deviation(run, player, config_label, seed)
        counterexample = find_counterexample(game, profile, deviation.policies, key)
        if is_animated:
            content = animation.animate_pair(game, counterexample, title, args.frames)
        else:
            content = timeline.encode_timeline(timeline.draw_pair_timeline(game, counterexample, title), suffix)
        text = describe_deviation(game, deviation, counterexample)
        lines = [f"{title}: {text.gain}", *text.sentences, *text.outcomes]
    write_atomically(output_path, lambda path: path.write_bytes(content))
    print(*lines, f"wrote {output_path}", sep="\n")
    return 0
