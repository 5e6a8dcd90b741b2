package record

import (
	"slices"
	"time"
)

// This file orders the values of one key, for a store that may lose writes and has to put them back.

// tagOf returns 0 for a value that is none of this format's.
func tagOf(value []byte) Tag {
	t, _, _ := splitHeader(value)
	return t
}

func (t Tag) isOutcome() bool { return t.hasContent() || t == Done || t == Unknown }

// ownerOf returns the nonce of a claim or a journal.
func ownerOf(value []byte) (owner Nonce) {
	copy(owner[:], value[min(headerSize, len(value)):])
	return owner
}

// A taskVersion is the part of a [Task] that orders its values.
type taskVersion struct {
	id        Nonce
	writes    uint64
	retention time.Duration
	isOpen    bool
}

// versionOf reports false for a value that is no task. A store calls it for each write, so unlike [DecodeTask] it allocates nothing.
func versionOf(value []byte) (v taskVersion, ok bool) {
	if tagOf(value) != tagTask || len(value) < headerSize+taskHeadSize {
		return taskVersion{}, false
	}
	head := reader{rest: value[headerSize:]}
	head.take(nonceSize) // the owner
	v.writes = head.number(8)
	v.id = Nonce(head.take(nonceSize))
	head.take(uint64(1 + len(Seed{}) + 8)) // HasTwin, Seed and Began
	v.retention, _ = ReadMillis(head.take(MillisSize))

	in := reader{rest: value[headerSize+taskHeadSize:]}
	in.sized(1)  // the name
	in.content() // the request
	in.content() // the last error
	outcome := in.content()
	if in.short {
		return taskVersion{}, false
	}
	v.isOpen = outcome.Tag == 0
	return v, true
}

// IsTask reports whether value is a task, or the head of one.
func IsTask(value []byte) bool { return tagOf(value) == tagTask }

// IsOpenTask reports whether value is a task that has no outcome yet.
func IsOpenTask(value []byte) bool {
	v, ok := versionOf(value)
	return ok && v.isOpen
}

// RetentionOfTask returns the least time for which a task is kept once it is closed, or 0 for any other value.
func RetentionOfTask(value []byte) time.Duration {
	v, _ := versionOf(value)
	return v.retention
}

// follows reports whether v is a later value of the same task.
func (v taskVersion) follows(other taskVersion) bool {
	switch {
	case v.id != other.id:
		return false
	case v.isOpen != other.isOpen:
		return other.isOpen
	default:
		return v.writes > other.writes
	}
}

// IsRestorable reports whether it is safe to write value again after a store has lost it.
// An issued token is not: a process that has since exited may have used it. For a like reason,
// an open task is safe only while it is known to be open, which package recent sees to.
func IsRestorable(value []byte) bool {
	switch t := tagOf(value); t {
	case Claim, tagJournal, tagUsed, tagState, tagMark, tagBlank, tagTask:
		return true
	default:
		return t.isOutcome()
	}
}

// Continues reports whether writing value in place of old, which may be nil, belongs to work that
// holds its key already: a renewal, a step or an outcome. Any other write may decide a race.
// So may the creation, the takeover and the closing of a task, since each of them decides what a caller is told.
// And so may the beginning of a task's step, which a cancellation must be able to name.
// The creation and the takeover of a journal decide which steps run, and in a cluster they may not be on the server that has confirmed the claim.
func Continues(old, value []byte) bool {
	switch t := tagOf(value); t {
	case tagTask:
		return continuesTask(old, value)
	case tagJournal:
		return tagOf(old) == tagJournal && ownerOf(old) == ownerOf(value)
	case Claim:
		return old != nil
	default:
		return t.isOutcome()
	}
}

func continuesTask(old, value []byte) bool {
	before, errBefore := DecodeTask(old)
	after, errAfter := DecodeTask(value)
	if errBefore != nil || errAfter != nil || !before.IsOpen() || !after.IsOpen() || before.ID != after.ID || before.Owner != after.Owner {
		return false
	}
	known := make(map[string]bool, len(before.Steps))
	for _, s := range before.Steps {
		known[s.Name] = true
	}
	return !slices.ContainsFunc(after.Steps, func(s Step) bool { return !known[s.Name] })
}

// FinishesTaskStep reports whether value is an open task in which more steps have their outcome than in old.
func FinishesTaskStep(old, value []byte) bool {
	before, errBefore := DecodeTask(old)
	after, errAfter := DecodeTask(value)
	return errBefore == nil && errAfter == nil && after.IsOpen() && countFinished(after.Steps) > countFinished(before.Steps)
}

func countFinished(steps []Step) (finished int) {
	for _, step := range steps {
		if step.IsFinished() {
			finished++
		}
	}
	return finished
}

// HasOneWriter reports whether only one call ever writes value. That is not so for a state or a task, which a move copies between stores.
func HasOneWriter(value []byte) bool {
	t := tagOf(value)
	return t == Claim || t == tagJournal || t == tagUsed || t.isOutcome()
}

// IsClaim reports whether value is a claim.
func IsClaim(value []byte) bool { return tagOf(value) == Claim }

// SameHolder reports whether a and b are claims of one call.
func SameHolder(a, b []byte) bool {
	return IsClaim(a) && IsClaim(b) && ownerOf(a) == ownerOf(b)
}

// Follows reports whether the two values show that a was written after b.
func Follows(a, b []byte) bool {
	switch ofA, ofB := tagOf(a), tagOf(b); {
	case ofA == tagUsed:
		return ofB == tagIssued
	case ofA.isOutcome():
		return ofB == Claim
	case SameHolder(a, b):
		later, _ := DecodeWork(a)
		earlier, _ := DecodeWork(b)
		return later.Horizon > earlier.Horizon
	case ofA == tagState && (ofB == tagState || ofB == tagBlank):
		later, _ := DecodeState(a)
		earlier, _ := DecodeStateOrBlank(b)
		return later.Steps > earlier.Steps
	case ofA == tagJournal && ofB == tagJournal:
		later, _ := DecodeJournal(a)
		earlier, _ := DecodeJournal(b)
		if later.Owner == earlier.Owner {
			return later.Writes > earlier.Writes
		}
		return later.progress() > earlier.progress()
	case ofA == tagTask && ofB == tagTask:
		later, _ := versionOf(a)
		earlier, _ := versionOf(b)
		return later.follows(earlier)
	}
	return false
}

// progress counts each step once for its start, and once for its outcome.
func (r Journal) progress() int { return len(r.Steps) + countFinished(r.Steps) }

// Outranks reports whether a value that a store once acknowledged, and that has not expired,
// should replace the different value that the store has now. holdsClaim says that the call which
// wrote the acknowledged value is still running.
//
// If neither value follows the other, two calls have each won the same race. Only the acknowledged value's call was told so.
// The other value comes from an old snapshot, or was written after the loss and reported to nobody.
func Outranks(acknowledged, standing []byte, holdsClaim bool) bool {
	switch t := tagOf(acknowledged); {
	case Follows(acknowledged, standing):
		return true
	case t != tagOf(standing) || Follows(standing, acknowledged):
		return false
	case t == tagJournal:
		return holdsClaim // a takeover changes the owner and nothing else
	case t == tagTask:
		// A closed task stands, since a caller may have been given its outcome. An open one yields to a closed one or to running work.
		return IsOpenTask(standing) && (holdsClaim || !IsOpenTask(acknowledged))
	default:
		return t == Claim || t == tagUsed || t == tagState
	}
}
