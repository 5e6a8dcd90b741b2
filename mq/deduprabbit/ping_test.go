package deduprabbit

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
)

// An ownPing is a wrapper that has its Guard's Ready only by embedding.
type ownPing struct {
	*dedup.Guard
	err error
}

func (w ownPing) Ping(context.Context) error { return w.err }

func TestAStoreThatAnswersAndIsNotReadyDelaysTheStartOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := deduptest.New(t)
		f.TakeStoreDown()
		check := checkOf(ownPing{Guard: f.Guard}) // as one that falls back on a second store
		if err := check(t.Context()); !errors.Is(err, dedup.ErrUnavailable) {
			t.Errorf("the first check gives %v", err)
		}
		time.Sleep(time.Minute)
		if err := check(t.Context()); err != nil {
			t.Errorf("a minute later it gives %v", err)
		}
	})
}

func TestAWrappersPingIsAlwaysHeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errDown := errors.New("the wrapper's own database is down")
		check := checkOf(ownPing{deduptest.New(t).Guard, errDown})
		for range 2 {
			if err := check(t.Context()); !errors.Is(err, errDown) {
				t.Errorf("the check gives %v", err)
			}
			time.Sleep(time.Hour)
		}
	})
}
