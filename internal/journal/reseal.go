package journal

import (
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// reseal seals the outcome of each step under the key that seals today. Each takeover restarts the
// journal's TTL, so a call that is retried for long enough would otherwise outlive the key of its steps.
//
// A step that no key opens stays as it is. So does one in clear that has no room to grow.
func (j *Journal) reseal(steps []record.Step) {
	room := maxResults
	for _, s := range steps {
		room -= len(s.Result)
	}
	for i, s := range steps {
		place := seal.Place{Key: j.terms.Key, Step: s.Name}
		clearTag, content, err := j.terms.Keys.Open(place, s.Tag, s.Result)
		if err != nil {
			continue
		}
		tag, sealed := j.terms.Keys.Seal(place, clearTag, content)
		growth := len(sealed) - len(s.Result)
		if growth <= room {
			steps[i] = record.Step{Tag: tag, Name: s.Name, Result: sealed}
			room -= growth
		}
	}
}
