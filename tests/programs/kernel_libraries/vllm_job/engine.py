"""engine.py mp | ray: drives two workers through vLLM's own executor."""

import json
import os
import pathlib
import sys

STEPS = 12
MODEL = {"architectures": ["Model"], "model_type": "llama", "hidden_size": 256, "num_attention_heads": 4}


def main():
    import modelless
    import ranks
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.executor.abstract import Executor

    ranks.Team.prepare()
    ModelRegistry.register_model("Model", modelless.Model)
    pathlib.Path("model").mkdir()
    pathlib.Path("model/config.json").write_text(json.dumps(MODEL))
    arguments = EngineArgs(
        model=os.path.abspath("model"),
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        async_scheduling=False,
        tensor_parallel_size=2,
        distributed_executor_backend=sys.argv[1],
        worker_cls="modelless.Worker",
    )
    config = arguments.create_engine_config()
    executor = Executor.get_class(config)(config)
    for _ in range(STEPS):
        batch = SchedulerOutput.make_empty()
        batch.total_num_scheduled_tokens = 1
        executor.execute_model(batch)
        executor.sample_tokens(None)
    executor.shutdown()


if __name__ == "__main__":
    main()
