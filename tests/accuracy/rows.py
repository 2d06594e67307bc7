import json

from accuracy.cli import main


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def score_rows(folder, *rows):
    """Run `score --responses`. Return the scored rows, or the exit status of a refusal."""
    source, output = write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
    status = main(["--responses", str(source), "--output", str(output)])
    return status or [json.loads(line) for line in output.read_text().splitlines()]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
