package storekit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
)

var errOverlooked = errors.New("the store gave the call no answer")

// A sender passes the queue's operations to a store's Send.
type sender struct {
	name string
	send func(context.Context, []*Op) error
}

// A batch is the memory for one call of Send.
type batch struct {
	ops      []Op
	pointers []*Op
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) add(op *dispatch.Op) {
	b.ops = append(b.ops, Op{Kind: Kind(op.Kind), Key: op.Key, Old: op.Old, Value: op.Value, TTL: op.TTL, Patch: op.Patch, Err: errOverlooked})
}

func (b *batch) recycle() {
	clear(b.ops)
	b.ops, b.pointers = b.ops[:0], b.pointers[:0]
	batches.Put(b)
}

func (s *sender) sendBatch(ctx context.Context, ops []*dispatch.Op) {
	b := batches.Get().(*batch)
	for _, op := range ops {
		b.add(op)
	}
	s.answer(ctx, b)
	for i, op := range ops {
		op.Current, op.Fence, op.Err = b.ops[i].Current, b.ops[i].Fence, b.ops[i].Err
	}
	b.recycle()
}

func (s *sender) sendOne(ctx context.Context, op dispatch.Op) (current []byte, fence uint64, err error) {
	b := batches.Get().(*batch)
	b.add(&op)
	s.answer(ctx, b)
	current, fence, err = b.ops[0].Current, b.ops[0].Fence, b.ops[0].Err
	b.recycle()
	return current, fence, err
}

func (s *sender) answer(ctx context.Context, b *batch) {
	for i := range b.ops {
		b.pointers = append(b.pointers, &b.ops[i])
	}
	failure := s.send(ctx, b.pointers)
	var refused []*Op
	for i := range b.ops {
		op := &b.ops[i]
		if failure != nil {
			op.Err = failure
		}
		if op.Err == nil {
			continue
		}
		op.Current, op.Fence = nil, 0
		op.Err = fmt.Errorf("%s: %w", s.name, op.Err)
		if op.Kind == Create && errors.Is(op.Err, backend.ErrFull) {
			refused = append(refused, op)
		}
	}
	if len(refused) > 0 {
		s.readInstead(ctx, refused)
	}
}

// readInstead reads the keys of Creates that a full server has refused, and answers those that have a record.
// Such a Create would have written nothing, and a duplicate must still get its replay.
func (s *sender) readInstead(ctx context.Context, creates []*Op) {
	reads := make([]*Op, len(creates))
	for i, op := range creates {
		reads[i] = &Op{Kind: Get, Key: op.Key, Err: errOverlooked}
	}
	// Send may reorder the slice that it is given.
	if err := s.send(ctx, slices.Clone(reads)); err != nil {
		return
	}
	for i, read := range reads {
		if read.Err == nil && read.Current != nil {
			creates[i].Current, creates[i].Err = read.Current, nil
		}
	}
}
