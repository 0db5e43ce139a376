"""Shards SmolLM2 over three ranks with transformers' own tensor parallelism, and asks it something.

pip install transformers accelerate
python sharded_model.py "What is the capital of France?"
"""

import sys

import coordinator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Shard:
    def __init__(self, ctx):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.distributed import DistributedConfig

        ctx.progress(f"loading {MODEL}")
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        # transformers finds torch's default process group, which the coordinator has made.
        self.model = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, distributed_config=DistributedConfig(tp_size=ctx.tp.size)
        )

    def answer(self, question, max_tokens):
        chat = [{"role": "user", "content": question}]
        inputs = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(self.model.device)
        ids = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return self.tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main(question="What is the capital of France?"):
    # The model has three key-value heads. transformers takes a whole GPU for each rank as soon as
    # it sees one, so they are hidden. With three or more, leave out `device` and `env`.
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    # With "always", the all-reduces that transformers gives to torch go through shared memory.
    spec = coordinator.GroupSpec(3, device="cpu", env=hidden, custom_all_reduce="always")
    # Imported once, before the ranks are forked, rather than once by each.
    launcher = coordinator.Local(preload=["transformers.models.llama.modeling_llama"])
    with coordinator.start_blocking(spec, worker=Shard, launcher=launcher) as group:
        print(group.options(reply_from=0).call("answer", question, 24))


if __name__ == "__main__":
    main(*sys.argv[1:2])
