package dedupwatermill_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

// A listener notes the outcome and the reason of each event about a message.
type listener struct {
	t     *testing.T
	heard []string
}

func (l *listener) observe(_ context.Context, e dedup.Event) {
	if (e.Op == dedup.OpMessage || e.Op == dedup.OpDo) && e.Consumer != "billing" {
		l.t.Errorf("an event has the consumer %q: %+v", e.Consumer, e)
	}
	if e.Op == dedup.OpMessage {
		l.heard = append(l.heard, string(e.Outcome)+e.Reason)
	}
}

// after handles a message, and checks what is heard of it.
func (l *listener) after(handle message.HandlerFunc, id string, want ...dedup.Outcome) {
	l.t.Helper()
	l.heard = nil
	_, _ = handle(message.NewMessageWithContext(routed, id, nil))
	if !slices.EqualFunc(l.heard, want, func(got string, want dedup.Outcome) bool { return got == string(want) }) {
		l.t.Errorf("heard %q, want %q", l.heard, want)
	}
}

func TestTheGuardsObserversHearOfEachTry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &listener{t: t}
		f := deduptest.New(t, dedup.WithObserver(l.observe))
		deduplicate := ours(f.Guard)

		l.after(deduplicate(failWith(errBroken)), "a", dedup.OutcomeFailed)
		l.after(deduplicate(func(msg *message.Message) (outputs, error) {
			msg.Nack()
			return nil, nil
		}), "a", dedup.OutcomeFailed)
		l.after(deduplicate(receipt), "a", dedup.OutcomeOK)
		l.after(deduplicate(receipt), "a", dedup.OutcomeReplayed)
		l.after(deduplicate(failWith(declined)), "b", dedup.OutcomeFinal)
		l.after(deduplicate(succeed), "b", dedup.OutcomeReplayed)
		l.after(deduplicate(produce(outputs{message.NewMessage("", make([]byte, dedup.MaxResult))})), "c", dedup.OutcomeOK)
		l.after(deduplicate(succeed), "c", dedup.OutcomeError)
		l.after(deduplicate(succeed), "", dedup.OutcomeRefused+"no-id")
		l.after(deduplicate(succeed), strings.Repeat("x", dedup.MaxKey), dedup.OutcomeRefused+"invalid-id")

		time.AfterFunc(time.Millisecond, f.Hold(key))
		l.after(deduplicate(succeed), "m1", dedup.OutcomeInFlight, dedup.OutcomeOK)

		// The first try gives up after the Guard's timeout, and Timeout cuts the second short.
		f.TakeStoreDown()
		l.after(middleware.Timeout(f.Guard.Settings().Timeout+time.Second)(deduplicate(succeed)), "d", dedup.OutcomeUnavailable)
	})
}

func TestObserverIsForADeduperThatHasNone(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		l := &listener{t: t}
		deduplicate := dedupwatermill.Middleware(onceFunc(f.Guard.Once), "billing", dedupwatermill.Observer(l.observe))
		l.after(deduplicate(failWith(declined)), "a", dedup.OutcomeFailed)
		l.after(deduplicate(succeed), "a", dedup.OutcomeOK)

		cannotKeep := deduplicate(receipt)
		l.after(cannotKeep, "b", dedup.OutcomeFailed)
		l.after(cannotKeep, "b", dedup.OutcomeRefused+"permanent")
	})
}
