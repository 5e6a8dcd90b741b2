package recent

import (
	"context"
	"testing"
	"time"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

// A crash can come between two writes of one batch, or of two that are under way at once.
func TestAWriteVouchesForNoneThatOverlapsIt(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		trip := Trip{Server: s.life, Sent: time.Now()}
		s.write(NewLog(0), "kept", result(1, 1), time.Hour)
		s.write(NewLog(0), "lost", result(2, 1), time.Hour)
		trip.Answered = time.Now()
		l.Wrote(trip, "kept", result(1, 1), time.Hour, true)
		l.Wrote(trip, "lost", result(2, 1), time.Hour, true)
		l.WasAlive(s.life, time.Now().Add(time.Second))
		s.fallBack(1)
		s.restore(l)
		wantKeys(t, s, "kept", "lost")
	})
}

func TestAKeyThatTheNextServerLacksIsNotForgotten(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(l, "k", result(1, 1), time.Hour)
		s.fallBack(0)
		l.FoundAbsent(Trip{Server: s.life, Sent: time.Now(), Answered: time.Now().Add(-time.Microsecond)}, "k")
		s.restore(l)
		wantKeys(t, s, "k")
	})
}

func TestTripsThatReachedTheNextServerUnnoticedProveNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(l, "lost", result(1, 1), time.Hour)
		s.write(l, "read", result(2, 1), time.Hour)
		trip := Trip{Server: s.life, Sent: time.Now(), Answered: time.Now().Add(time.Millisecond)}
		s.fallBack(0)
		s.records["late"] = result(3, 1)
		l.Wrote(trip, "late", result(3, 1), time.Hour, true)
		l.FoundAbsent(trip, "read")
		s.restore(l)
		wantKeys(t, s, "late", "lost", "read")
	})
}

func TestAKeyIsNotFreeBeforeItsStepsAreBack(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		keys := prefix.CallKeys("k")
		s.write(l, keys.Record, claim(1, 0), time.Hour)
		s.write(l, keys.Journal, record.Journal{}.Encode(), time.Hour)
		s.write(l, keys.Record, claim(1, time.Second), time.Hour)
		s.write(l, keys.Record, nil, 0)
		s.fallBack(1)
		r := l.Restoration(s.life, func(ctx context.Context, ops []*storekit.Op) error {
			for _, op := range ops {
				_ = s.send(ctx, []*storekit.Op{op})
				if len(s.records) == 0 {
					t.Error("the key is free, and its steps are missing")
				}
			}
			return nil
		})
		_, _ = r.All(t.Context(), func(string) bool { return true })
		wantKeys(t, s, keys.Journal)
	})
}
