package sim

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// A counter counts something that a run has exercised. A check that nothing put to the test proves nothing.
type counter int

const (
	calls counter = iota
	keysHeld
	healthyRecords
	healthyRenewedHolds
	replays
	failedWork
	hangUps
	comparedFences
	contestedTokens
	contestedSteps
	replayedSteps
	batchKeysHeld
	batchKeysDone
	overloadRefusals
	calmCalls
	lostMessages
	lateMessages
	doubledMessages

	// The counters from here on may stay at zero in one run, but not in a whole test.
	extensions
	lostLeases
	lateRecords
	unknownOutcomes
	crashedCalls
	interruptedSteps
	finalErrors
	mismatches
	replaysAcrossDeploys
	longWaitsForTheLink

	// These may always be zero: the first two are rare, and the third should not happen.
	supersededRecords
	halfRecords
	abandonedClaims
	counters
)

var counterNames = [counters]string{
	calls:                "calls",
	keysHeld:             "keys held",
	healthyRecords:       "results recorded on a healthy store",
	healthyRenewedHolds:  "keys held beyond their TTL on a healthy store",
	replays:              "replays",
	failedWork:           "runs of work that failed",
	hangUps:              "calls whose caller hung up",
	comparedFences:       "fences compared with another holder's",
	contestedTokens:      "tokens refused as used",
	contestedSteps:       "transitions refused as taken",
	replayedSteps:        "steps of a payment replayed",
	batchKeysHeld:        "keys held by a batch",
	batchKeysDone:        "keys that a batch found done",
	replaysAcrossDeploys: "replays of another deploy's result",
	longWaitsForTheLink:  "large results recorded after more than a timeout",
	halfRecords:          "results not known to be in both stores of a move",
	interruptedSteps:     "steps of a payment run as Interrupted",
	finalErrors:          "final errors",
	mismatches:           "payments refused for another amount",
	overloadRefusals:     "calls refused by overload alone",
	calmCalls:            "calls after the faults",
	lostMessages:         "messages lost",
	lateMessages:         "messages late",
	doubledMessages:      "messages doubled",
	extensions:           "locks extended",
	lostLeases:           "leases lost",
	lateRecords:          "results recorded after Do returned",
	supersededRecords:    "results that came after a successor",
	unknownOutcomes:      "unknown outcomes",
	crashedCalls:         "calls cut off by a crash",
	abandonedClaims:      "claims abandoned on a healthy store",
}

// A report is what came of one run, or the counts of several.
type report struct {
	counts [counters]atomic.Int64

	mu         sync.Mutex
	violations map[check][]string
	trace      []string
}

func (r *report) count(c counter) { r.counts[c].Add(1) }

func (r *report) addViolation(c check, v string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.violations == nil {
		r.violations = map[check][]string{}
	}
	r.violations[c] = append(r.violations[c], v)
}

func (r *report) addToTrace(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trace = append(r.trace, line)
}

func (r *report) addCounts(other *report) {
	for c := range counters {
		r.counts[c].Add(other.counts[c].Load())
	}
}

// unexercised names the counters before end that are zero.
func (r *report) unexercised(end counter) (names []string) {
	for c := range end {
		if r.counts[c].Load() == 0 {
			names = append(names, counterNames[c])
		}
	}
	return names
}

// formatViolations names the checks that failed, and then shows the first failure of each.
func (r *report) formatViolations() string {
	var b strings.Builder
	failed := slices.Sorted(maps.Keys(r.violations))
	fmt.Fprintf(&b, "%q", failed)
	for _, c := range failed {
		fmt.Fprintf(&b, "\n%s, first of %d %s", c, len(r.violations[c]), r.violations[c][0])
	}
	return b.String()
}

func (r *report) formatCounts() string {
	var b strings.Builder
	for c := range counters {
		fmt.Fprintf(&b, "\n%10d %s", r.counts[c].Load(), counterNames[c])
	}
	return b.String()
}
