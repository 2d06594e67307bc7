"""The usual column names. Where there are several groups, the first that a row has is used."""

OWN_PROMPTS = ("input_ids", "prompt", "messages")
TOKEN_IDS = ("input_ids", "tok_input", "input_tokens", "prompt_token_ids", "token_ids")
CONVERSATIONS = ("messages", "conversations", "conversation")
ARTICLES = ("article", "document")
QUESTIONS = ("question", "problem", "query", "instruction", "user_prompt", "question_content")
TEXTS = (*QUESTIONS, "input", "inputs", "input_text", "text", *ARTICLES)
PROMPTS = (
    ("input_ids",),
    ("prompt", "messages"),
    ("text_input",),  # DeepSeek-R1's file has ids too, but its reference run templates this text
    TOKEN_IDS[1:],
    (*CONVERSATIONS[1:], "turns"),
    TEXTS,
    ("source", "prompts", "questions"),
    ("user_input", "contents", "chat", "dialog"),
)
TEMPLATED = "templated_text_input"
CONTEXTS = ("context", "passage")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
HISTORIES = ("history", "chat_history", "conversation_history")
REQUESTS = ("body", "payload", "params", "request", "model_input")
"""Where OpenAI's batch files, aiperf, Anthropic, Gemini and Bedrock put a whole request."""
IMAGES = ("image", "images", "image_url", "image_path", "image_files", "image_data")
AUDIO = ("audio", "audio_url", "audio_path", "audio_filepath")
TRANSCRIPTS = ("reference", "transcript", "transcription", "text", "sentence")

ANSWERS = ("answer", "answers", "answer_key", "correct_answer", "expected_answer")
SUMMARIES = ("summary", "highlights")
REFERENCES = (
    ("reference",),
    ("gt_output", "ground_truth", "reference_answer", "references"),
    (*ANSWERS, "target", "gold", "expected", "expected_output"),
    ("output", "response", "completion", "solution", "canonical_solution", *SUMMARIES),
    ("label",),
    ("ideal", "expected_response", "gold_answer", "golden_answers", "ground_truths", "targets"),
)
LISTS = ("references", "answers", "golden_answers", "ground_truths", "targets")
SUBSETS = ("subset", "dataset", "category", "subject")
CHOICES = ("options", "choices")
FOR_SCORING = (
    *("metric", "id", "task_id", "question_id", "language", "entry_point", "test"),
    *("public_test_cases", "private_test_cases", "starter_code"),
)

INPUT_LENGTHS = (
    *("input_length", "input_len", "input_tokens", "prompt_tokens", "prompt_len"),
    *("prompt_tokens_count", "input_tokens_count", "context_tokens", "request_tokens"),
)
OUTPUT_LENGTHS = (
    *("output_length", "output_len", "output_tokens", "completion_tokens", "expected_output_len"),
    *("output_tokens_count", "generated_tokens", "response_tokens"),
)
OUTPUT_LIMITS = (
    *("max_new_tokens", "max_completion_tokens", "max_tokens", "max_output_tokens"),
    *OUTPUT_LENGTHS,
)

HEADERS = ([name for group in (*PROMPTS[:-2], INPUT_LENGTHS) for name in group], *PROMPTS[-2:])
"""Names that mark a line as a table's header. The later groups may also occur in a title."""
