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
	patchedWrites

	// These may always be zero: the first two are rare, and the third should not happen.
	supersededRecords
	halfRecords
	abandonedClaims

	// The counters from here on are those of tasks. These may not stay at zero in any run.
	taskAttempts
	tasksAccepted
	tasksDone
	tasksCancelled
	outcomesCompared

	// These may stay at zero in one run, but not in a whole test.
	tasksEndedAlone
	tasksDeclined
	cancelsTooLate
	cancelledEffects
	inputsRefused
	taskStepsReplayed
	taskStepsInterrupted
	taskStepsUndone
	tasksLeftToAPerson
	openTasksHandedOver
	copiesOutlivingTheirTwin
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
	patchedWrites:        "writes made by a patch",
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

	taskAttempts:             "attempts at tasks",
	tasksAccepted:            "tasks accepted",
	tasksDone:                "tasks done",
	tasksCancelled:           "tasks cancelled",
	outcomesCompared:         "outcomes compared with an earlier answer",
	tasksEndedAlone:          "accepted tasks that ended after their last client had left",
	tasksDeclined:            "tasks that ended with a final error",
	cancelsTooLate:           "Cancels that came too late",
	cancelledEffects:         "steps with an effect in a cancelled task",
	inputsRefused:            "tasks refused for another input",
	taskStepsReplayed:        "steps of a task replayed",
	taskStepsInterrupted:     "steps of a task run as Interrupted",
	taskStepsUndone:          "steps of a task run afresh after NoEffect",
	tasksLeftToAPerson:       "tasks that Resume left to a person",
	openTasksHandedOver:      "open tasks that the last deploy of a move found",
	copiesOutlivingTheirTwin: "open copies whose closed twin had expired",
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

// unexercised names the counters from first to just before end that are zero.
func (r *report) unexercised(first, end counter) (names []string) {
	for c := first; c < end; c++ {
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

// formatCounts leaves out the counters that are zero.
func (r *report) formatCounts() string {
	var b strings.Builder
	for c := range counters {
		if n := r.counts[c].Load(); n > 0 {
			fmt.Fprintf(&b, "\n%10d %s", n, counterNames[c])
		}
	}
	return b.String()
}
