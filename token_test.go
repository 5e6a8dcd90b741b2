package dedup_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

func (w *world) issue(opts ...dedup.CallOption) string {
	w.Helper()
	token, err := w.g.Issue(w.ctx, "ann", opts...)
	must(w, err)
	return token
}

func TestTokenWorksOnceForItsSubject(t *testing.T) {
	inWorld(t, func(w *world) {
		token := w.issue()
		w.want(w.g.Consume(w.ctx, "bob", token), dedup.ErrInvalidToken)
		must(w, w.rival.Consume(w.ctx, "ann", token))
		w.want(w.g.Consume(w.ctx, "ann", token), dedup.ErrDuplicate)
		w.want(w.g.Consume(w.ctx, "bob", token), dedup.ErrInvalidToken)
	})
}

func TestTokenExpires(t *testing.T) {
	inWorld(t, func(w *world) {
		inTime, late := w.issue(), w.issue()
		pass(5*time.Minute - 1)
		must(w, w.g.Consume(w.ctx, "ann", inTime))
		pass(1)
		w.want(w.g.Consume(w.ctx, "ann", late), dedup.ErrInvalidToken)
	})
}

func TestUsedTokenIsRememberedForItsOwnTTLAndAMinute(t *testing.T) {
	inWorld(t, func(w *world) {
		token := w.issue(dedup.TTL(time.Hour))
		must(w, w.rival.Consume(w.ctx, "ann", token))
		pass(61*time.Minute - 1)
		w.want(w.g.Consume(w.ctx, "ann", token), dedup.ErrDuplicate)
		pass(1)
		w.want(w.g.Consume(w.ctx, "ann", token), dedup.ErrInvalidToken)
	})
}

func TestDelayedIssueDoesNotReviveAUsedToken(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.next("Create", fate{there: 30 * time.Second})
		token := w.issue(dedup.TTL(10 * time.Second))
		must(w, w.g.Consume(w.ctx, "ann", token))
		pass(30 * time.Second)
		w.want(w.g.Consume(w.ctx, "ann", token), dedup.ErrDuplicate)
	})
}

func TestAlteredTokensAreInvalid(t *testing.T) {
	inWorld(t, func(w *world) {
		token := w.issue()
		altered := []string{"", token[1:], token + "=", token[:28] + "\n\n\n\n", strings.Repeat("_", 32), strings.Repeat("A", 32), strings.Repeat("x", 1<<20)}
		for i, c := range token {
			altered = append(altered, token[:i]+map[bool]string{true: "B", false: "A"}[c == 'A']+token[i+1:])
		}
		for _, bad := range altered {
			w.want(w.g.Consume(w.ctx, "ann", bad), dedup.ErrInvalidToken)
		}
		must(w, w.g.Consume(w.ctx, "ann", token))
	})
}

func TestConsumeSaysWhetherItsOutcomeIsKnown(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.next("Swap", fate{cut: true})
		must(w, w.g.Consume(w.ctx, "ann", w.issue()))

		first, second := w.issue(), w.issue()
		w.net.always(fate{back: time.Minute})
		err := w.g.Consume(w.ctx, "ann", first)
		w.want(err, dedup.ErrUnavailable)
		w.want(err, dedup.ErrUnknownOutcome)
		w.want(w.rival.Consume(w.ctx, "ann", first), dedup.ErrDuplicate)

		ctx, cancel := context.WithTimeout(w.ctx, time.Second)
		defer cancel()
		err = w.g.Consume(ctx, "ann", second)
		w.want(err, context.DeadlineExceeded)
		w.want(err, dedup.ErrUnknownOutcome)
		w.wantNot(w.g.Consume(ctx, "ann", second), dedup.ErrUnknownOutcome) // never sent
	})
}
