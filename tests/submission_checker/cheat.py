"""Run real LoadGen on a system that is honest, or cheats in one way.

Arguments: the folder, which may hold an audit.config; the scenario; the cheat.
"""

import array
import sys

import mlperf_loadgen as lg

EOS = 2


def respond(send, sample, ids, *count):
    buffer = array.array("i", ids)
    send([lg.QuerySampleResponse(sample.id, buffer.buffer_info()[0], 4 * len(ids), *count)])


def main(folder, scenario, cheat):
    def issue(samples):
        for sample in samples:
            ids = [7 + sample.index, 300, 41, EOS] + [EOS] * (cheat == "eos")
            if scenario != "Offline":
                respond(lg.FirstTokenComplete, sample, [0 if cheat == "first" else ids[0]])
            respond(lg.QuerySamplesComplete, sample, ids, len(ids) + (cheat == "count"))

    settings = lg.TestSettings()
    settings.scenario = getattr(lg.TestScenario, scenario)
    settings.mode = lg.TestMode.PerformanceOnly
    settings.use_token_latencies = True
    settings.server_target_qps = 2000
    settings.min_duration_ms, settings.min_query_count = 0, 20
    logs = lg.LogSettings()
    logs.log_output.outdir, logs.enable_trace = folder, False
    sut = lg.ConstructSUT(issue, lambda: None)
    qsl = lg.ConstructQSL(20, 20, lambda _: None, lambda _: None)
    lg.StartTestWithLogSettings(sut, qsl, settings, logs, f"{folder}/audit.config")
    lg.DestroyQSL(qsl)
    lg.DestroySUT(sut)


if __name__ == "__main__":
    main(*sys.argv[1:])
