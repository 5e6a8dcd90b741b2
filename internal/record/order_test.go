package record

import (
	"testing"
	"time"
)

func claimOf(horizon time.Duration) []byte {
	return Work{Tag: Claim, Owner: Nonce{1}, Horizon: horizon}.Encode()
}

func doneBy(owner byte) []byte { return Work{Tag: Done, Owner: Nonce{owner}}.Encode() }

func stateAfter(steps uint64) []byte {
	return State{Steps: steps, Trail: make([]StepID, steps), State: "s"}.Encode()
}

func TestNoWriteThatMakesAWinnerContinues(t *testing.T) {
	for name, c := range map[string]struct {
		old, value []byte
		want       bool
	}{
		"a claim":                        {nil, claimOf(0), false},
		"a token that is issued":         {nil, Issued(), false},
		"a token that is used":           {Issued(), Used(Nonce{1}), false},
		"a transition":                   {stateAfter(1), stateAfter(2), false},
		"a read":                         {nil, nil, false},
		"a renewal":                      {claimOf(0), claimOf(time.Second), true},
		"a step":                         {nil, Journal{}.Encode(), true},
		"an outcome":                     {claimOf(0), doneBy(1), true},
		"an outcome whose claim is gone": {nil, doneBy(1), true},
	} {
		if got := Continues(c.old, c.value); got != c.want {
			t.Errorf("for %s, Continues = %v", name, got)
		}
	}
}

func TestWhatAMoveCopiesHasSeveralWriters(t *testing.T) {
	for _, value := range [][]byte{stateAfter(1), Blank(), Issued()} {
		if HasOneWriter(value) {
			t.Errorf("%q has one writer", value)
		}
	}
}

func TestARestoredValueReplacesNoLaterOne(t *testing.T) {
	for name, c := range map[string]struct{ acknowledged, standing []byte }{
		"a renewal":       {claimOf(time.Second), claimOf(2 * time.Second)},
		"its outcome":     {claimOf(0), doneBy(1)},
		"another outcome": {doneBy(1), doneBy(2)}, // which may have been replayed already
		"a later state":   {stateAfter(1), stateAfter(2)},
		"a newer format":  {doneBy(1), []byte{formatVersion + 1, byte(Claim)}},
	} {
		if Outranks(c.acknowledged, c.standing, true) {
			t.Errorf("%s is replaced", name)
		}
	}
}
