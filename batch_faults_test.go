package dedup_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

func TestABatchIsRecordedAndReleasedAfterItsCallerHasHungUp(t *testing.T) {
	inWorld(t, func(w *world) {
		ctx, hangUp := context.WithCancel(w.ctx)
		defer hangUp()
		b, _ := w.g.OnceBatch(ctx, keysOf("ab"), func(_ context.Context, b dedup.Batch) error {
			// The release is the slower, so that it cannot land merely because the record was waited for.
			w.net.next("Delete", fate{there: time.Second})
			hangUp()
			b.Errs[1] = errWork
			return nil
		})
		w.wantBatch(b, []int{0, 1}, nil, errWork)
		w.wantStatus("a", dedup.StatusDone)
		w.wantStatus("b", dedup.StatusAbsent)
	})
}

func TestCreatesThatLeaveNoRecordMakeNoKeyOfABatchDone(t *testing.T) {
	inWorld(t, func(w *world) {
		b, err := storetest.New(w, forgetful{w.store}).OnceBatch(w.ctx, keysOf("ab"), succeeds)
		w.wantBatch(b, nil, dedup.ErrUnavailable, dedup.ErrUnavailable)
		if err == nil || !strings.Contains(err.Error(), "broke its contract") {
			w.Errorf("OnceBatch = %v", err)
		}
	})
}

func TestABatchWhoseLeaseIsLostBeforeItBeginsDoesNotRun(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.next("Create", fate{back: time.Second})
		b, err := w.g.OnceBatch(w.ctx, keysOf("ab"), succeeds, dedup.MaxRun(time.Second/2))
		w.want(err, dedup.ErrLeaseLost)
		w.wantBatch(b, nil, dedup.ErrUnavailable, dedup.ErrUnavailable)
		w.wantStatuses(keysOf("ab"), dedup.StatusAbsent)
	})
}

func TestStrayCopiesOfABatchsClaimsAreReleased(t *testing.T) {
	fail := func(context.Context, dedup.Batch) error { return errWork }
	for name, giveUp := range map[string]func(w *world){
		"the work failed": func(w *world) {
			w.net.next("Create", fate{there: 3 * time.Second})
			w.want(errOf(w.g.OnceBatch(w.ctx, keysOf("k"), fail)), errWork)
		},
		"another won, and failed": func(w *world) {
			await := start(func() error { return errOf(w.rival.Once(w.ctx, "k", takes(2*time.Second, errWork))) })
			w.net.next("Create", fate{there: 3 * time.Second})
			w.want(errOf(w.g.OnceBatch(w.ctx, keysOf("k"), fail)), dedup.ErrInFlight)
			w.want(await(), errWork)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				giveUp(w)
				pass(timeout)
				w.wantStatus("k", dedup.StatusAbsent)
			})
		})
	}
}

// The first renewal lands unanswered. When the store answers again, that one is what stands, and it is old by then.
func TestOneAnswerBetweenTwoOutagesGivesABatchAWholeLease(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, errOf(w.g.OnceBatch(w.ctx, keysOf("ab"), func(ctx context.Context, _ dedup.Batch) error {
			w.net.always(fate{cut: true})
			pass(lease * 6 / 10)
			w.net.always(fate{})
			pass(time.Second)
			w.net.always(fate{refused: true})
			pass(lease * 8 / 10)
			w.net.always(fate{})
			return context.Cause(ctx)
		})))
	})
}

func TestABatchIsRefusedWhileManyRecordsWaitForTheStore(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, errOf(w.g.OnceBatch(w.ctx, numbered(2100), func(context.Context, dedup.Batch) error {
			w.net.always(fate{refused: true})
			return nil
		})))
		claims := len(w.net.sent("Create"))
		b, _ := w.g.OnceBatch(w.ctx, keysOf("ab"), succeeds)
		if w.wantBatch(b, nil, dedup.ErrUnavailable, dedup.ErrUnavailable); len(w.net.sent("Create")) != claims {
			w.Error("claims were sent")
		}
		w.net.always(fate{})
		pass(timeout)
		must(w, errOf(w.g.OnceBatch(w.ctx, keysOf("ab"), succeeds)))
	}, dedup.WithTimeout(100*time.Millisecond))
}

func TestAWinThatComesAfterItsLeaseIsAnsweredAlikeAloneAndInABatch(t *testing.T) {
	const lease = 300 * time.Millisecond
	for name, once := range map[string]func(w *world) (ran bool, err error){
		"Once": func(w *world) (bool, error) { return w.g.Once(w.ctx, "k", takes(0, nil), dedup.Lease(lease)) },
		"OnceBatch": func(w *world) (bool, error) {
			b, err := w.g.OnceBatch(w.ctx, keysOf("k"), succeeds, dedup.Lease(lease))
			return len(b.First) > 0, err
		},
	} {
		for _, hasRival := range []bool{true, false} {
			inWorld(t, func(w *world) {
				w.net.next("Create", fate{back: 3 * lease})
				if hasRival {
					time.AfterFunc(2*lease, func() { w.want(errOf(w.rival.Once(w.ctx, "k", takes(0, nil))), nil) })
				}
				if ran, err := once(w); err != nil || ran == hasRival {
					w.Errorf("with a rival: %t: %s = %t, %v", hasRival, name, ran, err)
				}
			})
		}
	}
}
