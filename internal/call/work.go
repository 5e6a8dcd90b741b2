package call

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// Work describes what runs under a context. It is the only value that a Guard adds to one.
// Work that is nested in other work starts from a copy of the outer value, and changes what differs.
type Work struct {
	// Call is the innermost call of a Guard or an inbox. It is nil in a batch, which belongs to no one key.
	Call *Call
	// InStep means that the context is that of one of Call's steps.
	InStep bool

	// Lease is the innermost lease, of a call or a lock. It is nil in a Guard's batch, since no one fence could stand for all its keys.
	Lease *lease.Lease
	// GivenUpAt is when MaxRun ends the renewal of the innermost lease or batch. It is zero if that never happens.
	GivenUpAt time.Time

	// Detailer is nil unless a call that encloses this work has the option [Detail].
	Detailer Detailer

	enclosing *Call // like Call, but a batch does not hide it
	origin    *Origin
}

type workKey struct{}

// A workContext is context.WithValue without the second allocation.
type workContext struct {
	context.Context
	work Work
}

func (c *workContext) Value(key any) any {
	if key == (workKey{}) {
		return &c.work
	}
	return c.Context.Value(key)
}

// WorkOf returns the work that ctx belongs to, or the zero value.
func WorkOf(ctx context.Context) Work {
	if work, ok := ctx.Value(workKey{}).(*Work); ok {
		return *work
	}
	return Work{}
}

// Under returns a child of ctx that belongs to w.
func (w Work) Under(ctx context.Context) context.Context { return &workContext{ctx, w} }

// Begin returns w with c as its innermost call.
func (w Work) Begin(c *Call) Work {
	c.outer = w.enclosing
	w.Call = c
	w.enclosing = c
	w.InStep = false
	return w
}

// ForBatch returns the context for a batch's work, in which StepKey and Step find no call.
func ForBatch(ctx context.Context) context.Context {
	work := WorkOf(ctx)
	work.Call = nil
	return work.Under(ctx)
}

// A Call is one running call of Do or Once, on a Guard or an inbox.
type Call struct {
	Namespace string // empty for an inbox, and never for a Guard
	Key       string
	// Fingerprint is that of the call's content. It is empty if the call has none.
	Fingerprint record.Fingerprint
	// Steps is what package dedup needs to run the steps of a Resumable call, and nil for any other call.
	Steps Steps

	outer     *Call
	isUnknown atomic.Bool

	mu       sync.Mutex
	stepKeys map[string]bool // those that the work has asked for; see [BindingOf]
}

// Steps is the part of a Resumable call that this package knows of.
type Steps interface {
	// NoteUse is called when the work asks for a step's key, after which it may have had an effect.
	NoteUse()
}

// MarkUnknown says that the work may or may not have had its effect, as when it was cut short. If it then returns
// an error or panics, its key is not freed, and duplicates are told that the outcome is unknown.
func (c *Call) MarkUnknown() { c.isUnknown.Store(true) }

// IsUnknown reports whether [Call.MarkUnknown] was called.
func (c *Call) IsUnknown() bool { return c.isUnknown.Load() }
