package call

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/record"
)

// A Scope is the context of a call's work, and tells that work which call it is part of.
type Scope struct {
	context.Context
	Namespace string // empty for an inbox, and never for a Guard
	Key       string
	Journal   *journal.Journal // nil unless the call is Resumable

	// Fingerprint is that of the call's content. It is empty if the call has none.
	Fingerprint record.Fingerprint

	inDoubt atomic.Bool

	mu       sync.Mutex
	stepKeys map[string]bool // those that the work has asked for; see [BindingOf]
}

// MarkInDoubt says that the work was cut short, and may have had its effect. If it then returns
// an error or panics, its key is not freed, and duplicates are told that the outcome is unknown.
func (s *Scope) MarkInDoubt() { s.inDoubt.Store(true) }

// IsInDoubt reports whether [Scope.MarkInDoubt] was called.
func (s *Scope) IsInDoubt() bool { return s.inDoubt.Load() }

// A scope is the value of both of these keys, but [Unscoped] hides only the first.
type (
	scopeKey     struct{}
	enclosingKey struct{}
)

// Value implements [context.Context].
func (s *Scope) Value(key any) any {
	if key == (scopeKey{}) || key == (enclosingKey{}) {
		return s
	}
	return s.Context.Value(key)
}

// From returns the innermost scope of ctx, or nil.
func From(ctx context.Context) *Scope {
	s, _ := ctx.Value(scopeKey{}).(*Scope)
	return s
}

// enclosing is [From], but also finds the scope around a batch.
func enclosing(ctx context.Context) *Scope {
	s, _ := ctx.Value(enclosingKey{}).(*Scope)
	return s
}

// Unscoped returns the context for a batch's work, which belongs to no one key.
func Unscoped(ctx context.Context) context.Context {
	return context.WithValue(ctx, scopeKey{}, (*Scope)(nil))
}
