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

// taskOf returns a value of the task with that id. It is open if outcome is 0.
func taskOf(id, owner byte, writes uint64, outcome Tag) []byte {
	return Task{
		ID: Nonce{id}, Owner: Nonce{owner}, Writes: writes, Retention: time.Hour, Name: "pay", Outcome: Content{Tag: outcome},
		Request: Content{Result, []byte("input")}, LastError: Content{Result, []byte("error")}, Steps: []Step{{Tag: Begun, Name: "charge"}},
	}.Encode()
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
		"a new task":                     {nil, taskOf(1, 1, 1, 0), false},
		"a takeover":                     {taskOf(1, 1, 1, 0), taskOf(1, 2, 2, 0), false},
		"a task that is closed":          {taskOf(1, 1, 1, 0), taskOf(1, 1, 2, Done), false},
		"another task":                   {taskOf(1, 1, 1, 0), taskOf(2, 1, 2, 0), false},
		"the beginning of a task's step": {Task{ID: Nonce{1}, Owner: Nonce{1}, Retention: time.Hour}.Encode(), taskOf(1, 1, 2, 0), false},
		"any other write of its attempt": {taskOf(1, 1, 1, 0), taskOf(1, 1, 2, 0), true},
		"a renewal":                      {claimOf(0), claimOf(time.Second), true},
		"a new journal":                  {nil, Journal{}.Encode(), false},
		"the takeover of a journal":      {Journal{Owner: Nonce{1}}.Encode(), Journal{Owner: Nonce{2}}.Encode(), false},
		"a step":                         {Journal{Owner: Nonce{1}}.Encode(), Journal{Owner: Nonce{1}, Writes: 1}.Encode(), true},
		"a step that is sent as a patch": {Journal{Owner: Nonce{1}}.Head(), Journal{Owner: Nonce{1}, Writes: 1}.Head(), true},
		"an outcome":                     {claimOf(0), doneBy(1), true},
		"an outcome whose claim is gone": {nil, doneBy(1), true},
	} {
		if got := Continues(c.old, c.value); got != c.want {
			t.Errorf("for %s, Continues = %v", name, got)
		}
	}
}

func TestWhatAMoveCopiesHasSeveralWriters(t *testing.T) {
	for _, value := range [][]byte{stateAfter(1), Blank(), Issued(), taskOf(1, 1, 1, 0)} {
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

func TestWhichValueOfATaskIsRestored(t *testing.T) {
	for name, c := range map[string]struct {
		acknowledged, standing []byte
		whenIdle, whenRunning  bool
	}{
		"a later step":             {taskOf(1, 2, 3, 0), taskOf(1, 1, 2, 0), true, true},
		"an earlier step":          {taskOf(1, 1, 2, 0), taskOf(1, 2, 3, 0), false, false},
		"a rival's takeover":       {taskOf(1, 1, 2, 0), taskOf(1, 2, 2, 0), false, true},
		"closed over open":         {taskOf(1, 1, 2, Cancelled), taskOf(1, 2, 9, 0), true, true},
		"open over closed":         {taskOf(1, 2, 9, 0), taskOf(1, 1, 2, Cancelled), false, false},
		"closed over a new task":   {taskOf(1, 1, 2, Done), taskOf(2, 2, 1, 0), true, true},
		"open over a new task":     {taskOf(1, 1, 9, 0), taskOf(2, 2, 1, 0), false, true},
		"open over a cancellation": {taskOf(1, 1, 9, 0), taskOf(2, 2, 1, Cancelled), false, false},
		"two outcomes":             {taskOf(1, 1, 9, Done), taskOf(2, 2, 1, Cancelled), false, false},
	} {
		idle, running := Outranks(c.acknowledged, c.standing, false), Outranks(c.acknowledged, c.standing, true)
		if idle != c.whenIdle || running != c.whenRunning {
			t.Errorf("for %s, Outranks = %v, and %v with the claim", name, idle, running)
		}
	}
}

func TestTheVersionOfATaskIsReadWithoutDecodingIt(t *testing.T) {
	value := taskOf(1, 2, 3, 0)
	want := taskVersion{id: Nonce{1}, writes: 3, retention: time.Hour, isOpen: true}
	if got, ok := versionOf(value); got != want || !ok {
		t.Errorf("versionOf = %+v, %v", got, ok)
	}
	closed := taskOf(1, 2, 3, Done)
	for size := range closed {
		if IsOpenTask(closed[:size]) {
			t.Errorf("the first %d bytes of a closed task are an open one", size)
		}
	}
}
