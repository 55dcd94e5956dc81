"""Tokenizes a command line pasted from a POSIX shell, cmd, PowerShell or a notebook.

The dialect is unknown, so `shlex` does not apply: a backslash, an apostrophe or an ampersand can be part of a path.
"""

import re

_PROMPT = r"""
    ^[ \t]* (?:\([\w.-]+\)[ ])* (?:
        [\w.-]+@[\w.-]+ (?::[^\n$\#]*[$\#] | [ ][^\s]+[ ]%)  # user@host:~$, user@host ~ %
      | \[[\w.-]+@[^\]\n]*\][$\#]                            # [user@host directory]$
      | (?:PS[ ](?:[A-Za-z]:|/) | [A-Za-z]:\\) (?:(?![ ]--)[^<>\n])* >  # PS C:\>, C:\>
      | (?:[a-z]*sh-[\d.]+[$\#] | [$%❯]) (?=\s)              # bash-5.2#, $
    )"""
_WORD = r"""(?:
        "[^"]*" | \\['"] | (?<!\w)'[^']*'    # An apostrophe after a letter does not open a quotation.
      | <(?![\s-]) (?:(?![ ]--)[^<>\n])+ >   # A placeholder.
      | \\[ ] (?![\s\#<>|&`^\\] | --?[A-Za-z] | $)  # An escaped space.
      | (?<=[^\s&]) & (?=[\w\\])             # C:\R&D
      | (?![\\^`](?:\s|$)) [^\s|&;<>]
    )+"""
# Whitespace, continuation characters and continuation prompts match no named group.
_TOKEN = re.compile(
    rf"""(?P<prompt>{_PROMPT})
    | `\#[^`\n]*` | <\#[^\n]*?\#> | (?P<comment>\#[^\n]*) | ^More\? | \A\s*>+
    | (?:[\d&*]?>+ | <+(?![^<>\n]+>)) &? [ \t]* (?P<redirection>(?!--|\#){_WORD})?
    | (?P<separator>[|&;]+)
    | (?P<word>{_WORD})""",
    re.VERBOSE | re.MULTILINE,
)


def split_commands(text: str, program: re.Pattern[str]) -> list[list[str]]:
    """Returns the unquoted words of each command, without prompts, comments and redirections.

    A command starts after an operator or a prompt, and at each word that matches `program`. A newline does not end it.
    """
    commands = _tokenize_command(text, program)
    if not any(program.fullmatch(command[0]) for command in commands):
        # No command runs `program`, so a "#" in front of one that does is a root prompt.
        for comment in (token for token in _TOKEN.finditer(text) if token["comment"]):
            # A trailing continuation character counts as a flag.
            for command in _tokenize_command(re.sub(r"[\\^`]\s*$", " --", comment[0].lstrip("#")), program):
                if program.fullmatch(command[0]) and command[1:] and command[1].startswith("-"):
                    return _tokenize_command(text[: comment.start()] + text[comment.start() :].lstrip("#"), program)
    return commands


def _tokenize_command(text: str, program: re.Pattern[str]) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(text):
        word = _unquote_word(token["word"] or token["redirection"] or "")
        # In "> program", the ">" is a continuation prompt and not a redirection.
        if program.fullmatch(word):
            commands.append([word])
        elif token["word"]:
            commands[-1].append(word)
        elif token["separator"] or token["prompt"]:
            commands.append([])
    return [command for command in commands if command]


def _unquote_word(word: str) -> str:
    """Removes shell quoting. Keeps the single quotes that trtexec requires around a name that contains a colon."""
    word = re.sub(r"\\(['* ])", r"\1", word)
    return re.sub(r"""'[^']*'(?=:)|"([^"]*)"|(?<!\w)'([^']*)'""", lambda match: match[match.lastindex or 0], word)
