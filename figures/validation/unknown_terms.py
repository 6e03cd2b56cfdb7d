"""Finding and rewriting a figure's unknown terms: unknown field names, and unregistered ids and baseline sentences.

These terms are arbitrary sender text, so they are masked before display and folded to limit the number of groups.
"""

from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from figures.validation.codes import Code, Verdict
from figures.validation.rule_input import RuleInput
from portal.http.problems import ErrorItem
from portal.utils.exactjson import format_json_pointer, split_json_pointer
from portal.utils.text import quote_input
from registry.snapshot import Snapshot

type TermRewriter = Callable[[str], str]


@lru_cache(maxsize=8)
def get_known_terms(registry: Snapshot) -> frozenset[str]:
    """Return the verdicts, and all entry ids and current or former baseline sentences of `registry`."""
    ids = [entry.id for _, entry in registry.iter_entries()]
    sentences = [
        sentence
        for baseline in registry.baselines.values()
        for sentence in (baseline.sentence, *baseline.former_sentences)
    ]
    return frozenset([*Verdict, *ids, *sentences])


def find_unknown_terms(rule_input: RuleInput, known_terms: frozenset[str]) -> tuple[str, ...]:
    """Return every term that `rewrite_unknown_terms` would rewrite, including repeats."""
    terms: list[str] = []

    def collect_term(term: str) -> str:
        terms.append(term)
        return term

    rewrite_unknown_terms(
        rule_input, known_terms, rewrite_name=collect_term, rewrite_sentence=collect_term, rewrite_param=collect_term
    )
    return tuple(terms)


def rewrite_unknown_terms(
    rule_input: RuleInput,
    known_terms: frozenset[str],
    *,
    rewrite_name: TermRewriter,
    rewrite_sentence: TermRewriter,
    rewrite_param: TermRewriter,
) -> RuleInput:
    """Return a copy of `rule_input` with its unknown terms rewritten. Errors that become equal are deduplicated.

    `rewrite_name` receives unknown ids and field names, `rewrite_sentence` an unknown baseline sentence, and
    `rewrite_param` the name of each invalid guard param.
    """

    def rewrite_if_unknown(rewrite: TermRewriter, term: str | None) -> str | None:
        return rewrite(term) if term and term not in known_terms else term

    def rewrite_id(term: str | None) -> str | None:
        return rewrite_if_unknown(rewrite_name, term)

    return replace(
        rule_input,
        verdict=rewrite_id(rule_input.verdict),
        method=rewrite_id(rule_input.method),
        baseline=rewrite_id(rule_input.baseline),
        sentence=rewrite_if_unknown(rewrite_sentence, rule_input.sentence),
        descriptor=rewrite_id(rule_input.descriptor),
        labels=rule_input.labels and tuple(map(rewrite_id, rule_input.labels)),
        guards=tuple(
            guard and replace(guard, name=rewrite_id(guard.name), label=rewrite_id(guard.label))
            for guard in rule_input.guards
        ),
        faults=tuple(
            dict.fromkeys(
                rewrite_error_terms(error, rewrite_name=rewrite_name, rewrite_param=rewrite_param)
                for error in rule_input.faults
            )
        ),
    )


def rewrite_error_terms(error: ErrorItem, *, rewrite_name: TermRewriter, rewrite_param: TermRewriter) -> ErrorItem:
    """Rewrite an unknown field name or a guard param name in the pointer and the message of `error`.

    Only the last token of a pointer can be sender text. A message may contain it once, formatted by `quote_input`.
    """
    parent_pointer, name = split_json_pointer(error.pointer)
    if error.code == Code.UNKNOWN_FIELD:
        new_name = rewrite_name(name)
    elif parent_pointer.endswith("/params"):
        new_name = rewrite_param(name)
    else:
        return error
    issue = error.issue.replace(quote_input(name), quote_input(new_name), 1)
    return error._replace(pointer=parent_pointer + format_json_pointer(new_name), issue=issue)
