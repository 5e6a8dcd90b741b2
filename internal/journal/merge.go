package journal

import (
	"slices"

	"github.com/dedup/dedup/internal/record"
)

// Merge returns the journal that the stores have between them. It takes each store's value, or nil,
// with the previous store's first.
//
// Either copy may be ahead, since some processes have only one of the stores. But steps only go
// forward, so the furthest state of each counts. If the two have different outcomes for a step, the
// previous store's counts: the other never got there, so no work has gone on from it (invariant 6).
func Merge(values [][]byte) (merged record.Journal, exists bool, err error) {
	for _, value := range values {
		if value == nil {
			continue
		}
		next, err := record.DecodeJournal(value)
		switch {
		case err != nil:
			return record.Journal{}, false, err
		case !exists:
			merged, exists = next, true
		case next.Fingerprint.Matches(merged.Fingerprint):
			merged.Steps = addSteps(merged.Steps, next.Steps)
		case len(merged.Steps) == 0 && len(next.Steps) > 0:
			merged = next // the other is left from an attempt that never began
		}
	}
	return merged, exists, nil
}

// addSteps keeps within a journal's limits. The two copies exceed those together only if each has
// what the other lacks, and then what is in the new store alone is from a write that never counted.
func addSteps(steps, more []record.Step) []record.Step {
	room := maxResults
	for _, s := range steps {
		room -= len(s.Result)
	}
	for _, s := range more {
		if len(s.Result) > room {
			s = record.Step{Tag: record.Begun, Name: s.Name}
		}
		switch i := slices.IndexFunc(steps, func(known record.Step) bool { return known.Name == s.Name }); {
		case i < 0 && len(steps) < MaxSteps:
			steps, room = append(steps, s), room-len(s.Result)
		case i >= 0 && !steps[i].IsFinished():
			steps[i], room = s, room-len(s.Result)
		}
	}
	return steps
}
