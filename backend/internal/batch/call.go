package batch

import (
	"bytes"
	"time"
)

// A Kind names a method of [backend.Store].
type Kind byte

// The methods that can share a batch.
const (
	Create Kind = iota
	Swap
	Delete
	Get
)

// An Op is a method with its arguments.
type Op struct {
	Kind       Kind
	Key        string
	Old, Value []byte
	TTL        time.Duration
}

// Clone is for an Op that may outlive its caller, who is then free to change the slices.
func (op Op) Clone() Op {
	op.Old, op.Value = bytes.Clone(op.Old), bytes.Clone(op.Value)
	return op
}

// An Answer is what came of an Op.
type Answer struct {
	Wrote bool   // the Op's value stands now
	Other []byte // what stands otherwise
	Err   error
}

// Result returns what the store's method does.
func (a Answer) Result(op Op) (current []byte, err error) {
	switch {
	case a.Err != nil:
		return nil, a.Err
	case a.Wrote:
		return op.Value, nil
	}
	return a.Other, nil
}

// A Call is an Op in a batch.
type Call struct {
	Op
	SharesKey bool // with another call in its batch
	Answer

	leave  <-chan struct{}
	cutoff time.Time
	done   chan error // gets one value; after nil, the Answer is there

	flight  *flight // nil while it is queued
	awaited bool    // a queued call waits for its key
	settled bool    // done has its value, or is about to
}

func (c *Call) hasLeft() bool {
	select {
	case <-c.leave:
		return true
	default:
		return false
	}
}
