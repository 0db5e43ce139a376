"""vLLM's command line, with the async scheduling that it has on GPUs."""

from vllm.entrypoints.cli.main import main

from tests.vllm.lane.drive import keep_async_scheduling

keep_async_scheduling()  # Also in the engine's process, which imports this module.

if __name__ == "__main__":
    main()
