"""The dialects by name, as `module:class`, so that listing them imports nothing."""

DIALECTS = {
    "openai": "backends.http.dialects.openai:OpenAi",
    "vllm": "backends.http.dialects.vllm:Vllm",
    "sglang": "backends.http.dialects.sglang:Sglang",
    "trtllm": "backends.http.dialects.trtllm:TrtLlm",
    "llamacpp": "backends.http.dialects.llamacpp:LlamaCpp",
    "ollama": "backends.http.dialects.ollama:Ollama",
    "mtp-engine": "backends.http.dialects.mtp_engine:MtpEngine",
}
