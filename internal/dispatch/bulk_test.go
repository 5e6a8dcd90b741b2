package dispatch

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func write(key string, size int) Op { return Op{Kind: Swap, Key: key, Value: make([]byte, size)} }

// begunWithin has the Guard's patience.
func begunWithin(limit time.Duration) Terms {
	terms := within(limit)
	terms.Priority, terms.Due, terms.Patience = Begun, terms.Deadline, limit/3
	return terms
}

func TestBulkWritesFillALinkAndHoldUpNoSmallCall(t *testing.T) {
	shapes := append([]linkShape{{20, 256, 10, 5 * time.Millisecond}, {20, 256, 2, 5 * time.Millisecond}, zooKeeperLike, redisLike}, narrow...)
	for _, size := range []int{100 << 10, 500 << 10} {
		onLinks(t, func(l *link) {
			value := make([]byte, size)
			oneWrite := time.Duration(8*size) * time.Microsecond / time.Duration(l.megabits)
			const writes = 100
			var all sync.WaitGroup
			began := time.Now()
			for i := range writes {
				all.Go(func() {
					if err := l.Do(context.Background(), Op{Kind: Swap, Key: fmt.Sprint(i), Value: value}, begunWithin(2*time.Second)).Err; err != nil {
						l.Errorf("a write of %d bytes: %v", size, err)
					}
				})
			}
			l.calls.Go(func() {
				for !l.over.Load() {
					for _, terms := range []func(time.Duration) Terms{dueIn, within} {
						small, limit := terms(time.Second), l.roundTrip+2*queueingAllowed+oneWrite
						if small.Priority == New && l.maxInFlight == minSenders {
							// It waits for the write's batch, and then leaves together with the next write, which may be first on the link.
							limit += oneWrite
						}
						if took := l.timeOf(small); took > limit {
							l.Errorf("beside writes of %d bytes, a small call took %v", size, took)
						}
					}
				}
			})
			all.Wait()
			// The budget needs some round trips to grow.
			if took, needed := time.Since(began), writes*oneWrite; took > needed*6/5+8*l.roundTrip {
				l.Errorf("writes of %d bytes took %v, where the link needs %v", size, took, needed)
			}
		}, shapes...)
	}
}

func TestASilentBulkWriteHoldsUpOthersOnlyForAWhile(t *testing.T) {
	onWire(t, func(w *wire) {
		w.start(w.Context(), write("silent", minBulkBudget), dueIn(0))
		w.start(w.Context(), write("next", minBulkBudget), dueIn(0))
		time.Sleep(bulkStallAfter - time.Millisecond)
		w.wantSent("silent")
		time.Sleep(2 * stallAfter)
		w.wantSent("silent | next")
	})
}

func TestOnlyRenewalsPassALongLineOfBulkWrites(t *testing.T) {
	onWire(t, func(w *wire) {
		for range 1 + maxBulkWaiting {
			w.start(w.Context(), write("result", minBulkBudget), dueIn(0))
		}
		w.startAll("claim")
		w.start(w.Context(), create("renewal"), dueIn(time.Hour))
		w.wantSent("result | renewal")
		w.sent()[1].land()
		w.sent()
		w.sent()[0].land()
		if sent := w.sent(); len(sent) < 4 || w.only.fresh.len() > 0 {
			w.Errorf("the claim still waits after %d batches", len(sent))
		}
	})
}

func TestCallsThatBelongTogetherShareABatchWhateverTheirSizes(t *testing.T) {
	onWire(t, func(w *wire) {
		go w.DoAll(w.Context(), []Op{write("a", 1), write("b", minBulkBudget), write("c", bulkSize), write("d", 1)}, dueIn(0))
		synctest.Wait()
		w.wantSent("a b c d")
	})
}

func TestARenewalThatWasHeldUpMayFinishBeforeTheNextLargeWrite(t *testing.T) {
	for _, isAnswered := range []bool{true, false} {
		onWire(t, func(w *wire) {
			w.start(w.Context(), write("first", minBulkBudget), dueIn(0))
			w.start(w.Context(), write("next", minBulkBudget), dueIn(0))
			w.start(w.Context(), create("renewal"), dueIn(0))
			time.Sleep(4 * queueingAllowed)
			w.sent()[0].land()
			w.wantSent("first | renewal")
			if isAnswered {
				w.sent()[1].land()
			} else {
				time.Sleep(queueingAllowed + time.Millisecond)
			}
			w.wantSent("first | renewal | next")
		})
	}
}
