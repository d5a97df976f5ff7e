"""`refllm completion`: continue a text. With -cnv it is `refllm cli`, which has the same flags."""

import argparse
import logging
from argparse import BooleanOptionalAction

from refllm.cli.generation_flags import (
    add_chat_arguments,
    add_generation_arguments,
    chat_options,
    generation_options,
)
from refllm.cli.image_flags import add_image_arguments
from refllm.cli.load_flags import add_load_arguments, command_log, load_model
from refllm.cli.parser import flag, switch
from refllm.cli.prompt_flags import add_prompt_arguments, expand, read_prompt, text_or_file
from refllm.errors import InvalidInputError
from refllm.machine import collector_paused

logger = logging.getLogger(__name__)

_CHAT_ONLY = (
    *("system_prompt", "system_prompt_file", "chat_template", "chat_template_file", "chat_template_kwargs"),
    *("reasoning", "reasoning_effort", "reasoning_budget", "reasoning_budget_message", "reasoning_format"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m FILE | -hf REPO] [-p TEXT] [flags]"
    g = add_prompt_arguments(parser, "the text to continue, or the first message of a chat")
    system = g.add_mutually_exclusive_group()
    flag(system, "-sys --system-prompt", "the system message of a chat", metavar="TEXT")
    flag(system, "-sysf --system-prompt-file", "the same, from a file", metavar="FILE")
    flag(g, "--prompt-cache", "keep the evaluated prompt in this file, for a faster start", metavar="FILE")
    flag(g, "--prompt-cache-all", "keep the input and the replies in it too", action="store_true")
    flag(g, "--prompt-cache-ro", "read it, but do not write it", action="store_true")

    g = parser.add_argument_group("taking turns")
    flag(g, "-cnv --conversation", "chat through the model's template", action="store_true", default=None)
    flag(g, "-no-cnv --no-conversation", "continue raw text", action="store_false", dest="conversation")
    flag(g, "-st --single-turn", "leave after one reply", action="store_true")
    flag(g, "-i --interactive", "in raw text, take turns with the model", action="store_true")
    flag(g, "-if --interactive-first", "the same, and go first", action="store_true")
    flag(g, "-r --reverse-prompt", "end a reply at this text; may be repeated", action="append", default=[],
         metavar="TEXT")  # fmt: skip
    flag(g, "--in-prefix", "put before each input, in place of a template", default="", metavar="TEXT")
    flag(g, "--in-suffix", "put after each input, in place of a template", default="", metavar="TEXT")
    flag(g, "--in-prefix-bos", "put BOS before each input", action="store_true")
    flag(g, "-mli --multiline-input", r"go on reading until a line ends with \ or /", action="store_true")

    g = parser.add_argument_group("display")
    flag(g, "-co --color", "colour the prompt and the input", type=switch, nargs="?", const=True,
         metavar="on|off|auto")  # fmt: skip
    flag(g, "--display-prompt", "print the prompt before the reply", action=BooleanOptionalAction)
    flag(g, "-sp --special", "print control tokens", action="store_true")
    flag(g, "--verbose-prompt", "log the prompt's tokens", action="store_true")
    flag(g, "--simple-io", "no line editing", action="store_true")
    flag(g, "--perf --show-timings", "log timings at the end (default)", "PERF SHOW_TIMINGS",
         action=BooleanOptionalAction, default=True)  # fmt: skip

    add_load_arguments(parser)
    add_generation_arguments(parser)
    add_chat_arguments(parser)
    add_image_arguments(parser)
    parser.set_defaults(
        chat_by_default=False, chat_only={name: parser.get_default(name) for name in _CHAT_ONLY}
    )


def run(args: argparse.Namespace) -> int:
    with collector_paused():
        from refllm.cli.attachments import first_images
        from refllm.cli.conversation import Conversation
        from refllm.cli.raw_text import RawText
        from refllm.cli.session import Session
        from refllm.text import sandbox

    with command_log(args):
        if not args.prompt_cache and (args.prompt_cache_all or args.prompt_cache_ro):
            raise InvalidInputError("--prompt-cache-all and --prompt-cache-ro need --prompt-cache FILE")
        prompt = read_prompt(args)
        system_prompt = text_or_file(args.system_prompt, args.system_prompt_file)
        args.in_prefix = expand(args, args.in_prefix)
        args.in_suffix = expand(args, args.in_suffix)
        args.reverse_prompt = [expand(args, text) for text in args.reverse_prompt if text]
        chatting = _uses_template(args)
        images = first_images(args, chatting)
        generation_options(args)  # check the flags before any download
        chat_options(args)
        if chatting:
            sandbox.start()
        with load_model(args) as model:
            session = Session(args, model)
            status = 0
            try:
                if chatting and args.single_turn:
                    Conversation(session, system_prompt, images).answer_once(prompt)
                elif chatting:
                    status = Conversation(session, system_prompt, images).chat(prompt)
                elif args.interactive or args.interactive_first or args.conversation:
                    user_first = args.interactive_first or (args.conversation and not args.single_turn)
                    RawText(session, prompt).interact(user_first or not (prompt or session.cached))
                else:
                    RawText(session, prompt).complete()
            except KeyboardInterrupt:
                status = 130
            except Exception:
                session.console.end_line()
                raise
            session.finish()
            return status


def _uses_template(args: argparse.Namespace) -> bool:
    """As in llama.cpp, a prefix or suffix for the input takes the template's place."""
    framed = bool(args.in_prefix or args.in_suffix or args.in_prefix_bos)
    if args.conversation is None and args.chat_by_default:
        args.conversation = not (framed and (args.interactive or args.interactive_first))
    if args.conversation and not framed:
        return True
    if unused := [name for name, default in args.chat_only.items() if getattr(args, name) != default]:
        names = ", ".join("--" + name.replace("_", "-") for name in unused)
        logger.warning("no effect on raw text, which has no chat template (-cnv turns it on): %s", names)
    if framed and not (args.conversation or args.interactive or args.interactive_first):
        logger.warning("no effect without --interactive: --in-prefix, --in-suffix, --in-prefix-bos")
    return False
