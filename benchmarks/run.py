"""Runs Surefoot's benchmarks on whatever device is present, and prints Markdown tables.

python benchmarks/run.py                        # everything
python benchmarks/run.py cartpole --impl jax    # one table
"""

import argparse

import gradients
import harness
import overhead
import precision
import scaling
import startup

from surefoot.upstream import warp

SECTIONS = (*overhead.CASES, "scaling", "gradients", "precision", "startup")


def main() -> None:
    parser = argparse.ArgumentParser(description="Surefoot's benchmarks.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--impl", choices=("jax", "warp"), help="default: both")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--num-envs", type=int, help="default: sized for the device")
    parser.add_argument("--only", nargs="+", help="wrappers to time, by the end of their names")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")

    warp.hide_kernel_log()
    harness.print_machine()
    for section in options.sections or SECTIONS:
        if section == "gradients":
            gradients.run(options.rounds, options.num_envs)
        elif section == "precision":
            precision.run(options.rounds, options.num_envs)
        elif section == "startup":
            startup.run()
        else:
            for impl in [options.impl] if options.impl else ["jax", "warp"]:
                if section == "scaling":
                    scaling.run(impl, options.rounds, options.num_envs)
                else:
                    overhead.run(section, impl, options.rounds, options.num_envs, options.only)


if __name__ == "__main__":
    main()
