// Package outcome holds what has become of one protected HTTP request, beyond what its response shows.
// The handler, a framework's adapter and the modes that are stacked on the request all report to it.
//
// The adapters are modules of their own, and may be built with a later root than they require.
// So what they use of this package must stay.
package outcome

import (
	"context"
	"errors"
	"sync"
)

// An Outcome is safe for concurrent use, since a handler may go on after a timeout has answered for it.
type Outcome struct {
	mu    sync.Mutex
	facts Facts
}

// Facts are what has been reported so far.
type Facts struct {
	// Discarded means that the handler has said that it failed, whatever its response.
	Discarded bool
	// Failed means that the handler has returned an error, which outer code will turn into a response.
	Failed bool
	// Unkept means that the response has a status, and a body that cannot be stored.
	Unkept bool
	// Panicked means that the response is that of middleware which has recovered the handler's panic.
	Panicked bool
	// Cancelled is why the handler's context has ended, or nil.
	Cancelled error
	// Refusal is the type of the problem that a mode has answered with, or empty.
	Refusal string
	// Resumable means that a mode keeps the handler's steps.
	Resumable bool
}

// Facts returns a copy.
func (o *Outcome) Facts() Facts {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.facts
}

// Finish returns the facts to a mode whose handler has returned. Failed and Unkept hold for that mode alone:
// middleware between it and an outer mode may yet write a response that the outer one can keep.
func (o *Outcome) Finish() Facts {
	o.mu.Lock()
	defer o.mu.Unlock()
	facts := o.facts
	o.facts.Failed = false
	o.facts.Unkept = false
	return facts
}

// Discard sets [Facts.Discarded].
func (o *Outcome) Discard() { o.report(func(f *Facts) { f.Discarded = true }) }

// Fail sets [Facts.Failed].
func (o *Outcome) Fail() { o.report(func(f *Facts) { f.Failed = true }) }

// LoseBody sets [Facts.Unkept].
func (o *Outcome) LoseBody() { o.report(func(f *Facts) { f.Unkept = true }) }

// Refuse sets [Facts.Refusal].
func (o *Outcome) Refuse(problem string) { o.report(func(f *Facts) { f.Refusal = problem }) }

// KeepSteps sets [Facts.Resumable].
func (o *Outcome) KeepSteps() { o.report(func(f *Facts) { f.Resumable = true }) }

// Cancel sets [Facts.Cancelled], unless cause is nil.
func (o *Outcome) Cancel(cause error) {
	if cause != nil {
		o.report(func(f *Facts) { f.Cancelled = cause })
	}
}

// CheckDeadline takes the context that a framework's handler has ended with. Middleware inside the mode
// may have given it a deadline. Such middleware cancels the context on its way out, so only the deadline counts.
func (o *Outcome) CheckDeadline(ctx context.Context) {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		o.Cancel(context.Cause(ctx))
	}
}

// report does nothing for a request that no mode protects.
func (o *Outcome) report(change func(*Facts)) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	change(&o.facts)
}
