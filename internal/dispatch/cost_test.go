//go:build !race

package dispatch

import (
	"context"
	"testing"
	"time"
	"unsafe"
)

// Under the race detector a sync.Pool drops some of what it is given, and frames are larger.

func TestALoneCallAllocatesLittle(t *testing.T) {
	q := NewQueue(Config{Send: func(_ context.Context, ops []*Op) { ops[0].Err = nil }, MaxBatch: 1})
	defer q.Close()
	op, terms := create("k"), within(time.Hour)
	const want = 4 // the batch, its context's channel and values, and the start of its goroutine
	if got := testing.AllocsPerRun(1000, func() { q.Do(t.Context(), op, terms) }); got > want {
		t.Errorf("a call makes %v allocations, want %d", got, want)
	}
}

func TestASendersStackDoesNotMoveInsideTheStore(t *testing.T) {
	var hasMoved bool
	send := func(_ context.Context, ops []*Op) {
		var onStack byte
		before := addressOf(&onStack)
		useMuchStack()
		hasMoved = before != addressOf(&onStack)
		ops[0].Err = nil
	}
	q := NewQueue(Config{Send: send, MaxBatch: 1})
	defer q.Close()
	// The collector may shrink a stack at any time, so one call that keeps its stack is enough.
	for range 10 {
		if reply := q.Do(t.Context(), create("k"), within(time.Hour)); reply.Err == nil && !hasMoved {
			return
		}
	}
	t.Error("the stack has moved in each call")
}

//go:noinline
func useMuchStack() {
	var frame [10 << 10]byte
	keep(frame[:])
}

// addressOf must not be inlined, or the compiler would take two addresses of one variable for equal.
//
//go:noinline
func addressOf(b *byte) uintptr { return uintptr(unsafe.Pointer(b)) }
