package dispatch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/dedup/dedup/backend"
)

var errNoAnswer = errors.New("the store gave the call no answer")

// sendDistinct answers ops in rounds, so that the store never gets a key twice in one batch. A round sends
// the first op on each key. Most later ops on that key are its duplicates, and take their answer from it.
// The others go into the next round.
func (q *Queue) sendDistinct(ctx context.Context, ops []*Op) {
	for _, op := range ops {
		op.Err = errNoAnswer
	}
	// This seldom runs on a caller's goroutine, so nobody else could recover a panic, and the process would end.
	defer func() {
		if p := recover(); p != nil {
			err := fmt.Errorf("the store panicked: %v\n%s", p, debug.Stack())
			for _, op := range ops {
				op.Err = err
			}
		}
	}()
	for len(ops) > 1 {
		ops = q.sendRound(ctx, ops)
	}
	if len(ops) == 1 {
		q.config.Send(ctx, ops)
	}
}

// sendRound sends the first op on each key, and returns the ops that still have no answer.
func (q *Queue) sendRound(ctx context.Context, ops []*Op) (unanswered []*Op) {
	firstByKey := make(map[string]*Op, len(ops))
	round := make([]*Op, 0, len(ops))
	var later []*Op
	for _, op := range ops {
		if firstByKey[op.Key] != nil {
			later = append(later, op)
			continue
		}
		firstByKey[op.Key] = op
		round = append(round, op)
	}
	q.config.Send(ctx, round)

	unanswered = later[:0]
	for _, op := range later {
		if first := firstByKey[op.Key]; first != nil && op.canShareAnswerOf(first) {
			op.copyAnswerOf(first)
			continue
		}
		unanswered = append(unanswered, op)
		delete(firstByKey, op.Key) // op may change the record, so the ops behind it must be answered after it
	}
	return unanswered
}

// canShareAnswerOf reports whether the answer of first, an earlier op on the same key, also answers op.
func (op *Op) canShareAnswerOf(first *Op) bool {
	switch {
	case first.Patch != nil, op.Patch != nil:
		return false // such an op names only the head of a value, and may be answered with only a head
	case first.Err != nil:
		// An op of another kind, with a smaller value or with valid arguments might succeed where first failed.
		return op.Kind == first.Kind && len(op.Value) >= len(first.Value) && !errors.Is(first.Err, backend.ErrInvalid)
	case first.Kind == Delete && op.Kind != Delete:
		return false // a store need not wait for replicas before it answers a Delete, so that answer may not be durable
	case first.Kind == Fence, op.Kind == Fence:
		return false
	default:
		wouldWrite := op.Kind != Get && bytes.Equal(op.Old, first.Current) // the Old of a Create is nil
		return !wouldWrite
	}
}

func (op *Op) copyAnswerOf(first *Op) {
	op.Err = first.Err
	if first.Err == nil {
		op.Current = bytes.Clone(first.Current)
	}
}
