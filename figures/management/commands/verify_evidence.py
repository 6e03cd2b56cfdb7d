from collections import Counter
from collections.abc import Iterator
from typing import IO

from figures.cli.output import format_outcome_summary
from figures.cli.verification import OfflineVerificationCommand
from figures.integrity.formats import VerifierKey, to_base64
from figures.integrity.packs import verify_evidence_pack


class Command(OfflineVerificationCommand):
    help = "Check an evidence pack offline, and count its outcomes."

    def verify_file(self, file: IO[bytes], key: VerifierKey) -> Iterator[str]:
        pack = verify_evidence_pack(file, key)
        manifest, checkpoint = pack.manifest, pack.checkpoint
        entry_range = (
            f"entries {manifest.first_index} to {manifest.last_index}" if manifest.leaf_range else "no entries"
        )
        yield f"The pack is valid: {entry_range} of the log {key.name}, with {len(pack.erased_indexes):,} erased."
        yield f"Its checkpoint has size {checkpoint.size} and root {to_base64(checkpoint.root)}"
        yield f"Decisions from {manifest.since or 'the start'} until {manifest.until}:"
        counts_by_service: dict[str, Counter[str]] = {}
        for (service, outcome), count in sorted(pack.outcome_counts.items()):
            counts_by_service.setdefault(service, Counter())[outcome] = count
        for service, outcome_counts in [
            *counts_by_service.items(),
            ("Total", sum(counts_by_service.values(), Counter())),
        ]:
            yield f"  {service}: {format_outcome_summary(outcome_counts)}"
