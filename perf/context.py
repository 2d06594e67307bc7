"""Prefill of 512 tokens, and plain decoding after 4,000, against the peers."""

import itertools
from contextlib import ExitStack

from loadgen_harness.flags import whole
from perf import race
from perf.contestants import Ours
from perf.workload import WorkItem, load_prompts


def main() -> None:
    parser = race.peer_flags(__doc__)
    parser.add_argument("--prefills", type=whole(1), default=5, metavar="N")
    args = parser.parse_args()
    text = itertools.cycle(itertools.chain(*load_prompts(args.dataset, args.prompt_column, 256)))

    def job(prompt_tokens: int, new_tokens: int) -> WorkItem:
        return WorkItem(list(itertools.islice(text, prompt_tokens)), new_tokens, is_forced=True)

    short, long = [job(512, 1) for _ in range(args.prefills)], [job(4000, 128)]
    ours = Ours("ours", **race.engine_options(args), speculative_steps=0)
    with ExitStack() as stack:
        everyone = [ours, *race.llama_variants(args, long, [1], stack)]
        everyone += race.openvino_variants(args, stack)
        prefill = {n: 512_000 / r.ttft_ms for n, r in race.race_alone(everyone, short).items()}
        decode = {n: r.decode_rate for n, r in race.race_alone(everyone, long).items()}
    race.print_heading("Prefill", short, args.threads)
    race.print_rates(prefill, ours.name)
    race.print_heading("Decoding", long, args.threads)
    race.print_rates(decode, ours.name)


if __name__ == "__main__":
    main()
