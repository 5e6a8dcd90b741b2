package dedup

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// This file has what a Resumable call does besides a plain one.

// openJournal gives scope its journal, and returns the context for work that may now begin.
func (g *Guard) openJournal(work context.Context, scope *call.Scope, l *lease.Lease, s call.Settings) (context.Context, error) {
	// The journal lasts through the longest attempt, and then for as long as its retries may come.
	terms := journal.Terms{
		Key:         g.storedKey(record.KindJournal, scope.Key),
		Fingerprint: s.Fingerprint,
		TTL:         s.Retention + s.MaxRun + s.TTL,
		Keys:        g.config.keys,
	}
	var err error
	if scope.Journal, err = journal.Open(work, g.client, l, terms); err == nil {
		// A holder that was paused may find no journal because its successor has finished.
		err = l.Err()
	}
	switch cause := context.Cause(work); {
	case err == nil:
		if s.KeepsOverdue {
			g.keepJournal(l, scope.Journal, s.MaxRun)
		}
		return context.WithValue(work, resumingGuard{}, g), nil
	case errors.Is(cause, ErrLeaseLost):
		return nil, lease.Unavailable(cause)
	case errors.Is(err, ErrLeaseLost):
		return nil, lease.Unavailable(err)
	default:
		return nil, err
	}
}

// keepJournal is for an attempt that may hold its key for longer than the maxRun in the journal's TTL.
// It refreshes the journal when half of that is used up, which leaves the other half for failures.
func (g *Guard) keepJournal(l *lease.Lease, j *journal.Journal, maxRun time.Duration) {
	l.AfterEachRenewal(func(ctx context.Context) {
		err := j.Refresh(ctx, maxRun/2)
		if err != nil && ctx.Err() == nil {
			g.config.logger.WarnContext(ctx, "dedup: the steps of running work could not be stored again, and may expire", "key", l.Key(), "error", err)
		}
	})
}

// removeJournal takes one of the journal's two ways to remove itself.
func (g *Guard) removeJournal(ctx context.Context, key string, remove func(context.Context) error) {
	if err := remove(context.WithoutCancel(ctx)); err != nil {
		g.config.logger.WarnContext(ctx, "dedup: a journal that is no longer needed stays until it expires", "key", g.storedKey(record.KindJournal, key), "error", err)
	}
}

// judgeClaim answers a call that has met a claim with another fingerprint. That claim may be an
// intruder's, who is about to be turned away by the journal, and then the call must try again.
func (g *Guard) judgeClaim(ctx context.Context, key string, claim record.Work, fingerprint record.Fingerprint) error {
	keys := g.keyPrefix.CallKeys(key)
	journals, err := g.readJournals(ctx, keys)
	if err != nil {
		return err
	}
	switch bound, exists, err := journal.Merge(journals); {
	case err != nil:
		return err
	case exists && bound.Fingerprint.Matches(fingerprint):
		return ErrInFlight
	case exists:
		return ErrMismatch
	}
	// The journal may be gone because the intruder has left, and the right request has finished.
	// Only a claim that stood all the while shows that there was none.
	value, err := g.client.Look(ctx, keys.Record)
	if err != nil {
		return err
	}
	if now, err := record.DecodeWork(value); err == nil && now.Owner == claim.Owner {
		return ErrMismatch
	}
	return ErrInFlight
}
