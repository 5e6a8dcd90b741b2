package dedupgrpc_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func TestObserversHearOfEachCallWithItsMethod(t *testing.T) {
	events := make(chan string, 10)
	observer := dedup.WithObserver(func(_ context.Context, e dedup.Event) {
		if e.Route != pb.TestService_UnaryCall_FullMethodName {
			t.Errorf("the route is %q", e.Route)
		}
		events <- strings.TrimSpace(fmt.Sprint(e.Op, " ", e.Outcome, " ", e.Reason))
	})
	serveWith(t, user, []dedup.Option{observer}, func(s *service) {
		wantEvents := func(ctx context.Context, size int32, want ...string) {
			s.Helper()
			s.call(ctx, size)
			var got []string
			for len(events) > 0 {
				got = append(got, <-events)
			}
			if !slices.Equal(got, want) {
				s.Errorf("the events are %q, want %q", got, want)
			}
		}
		wantEvents(s.as("ann", "k"), 1, "request ok", "do ok")
		wantEvents(s.as("ann", "k"), 1, "do replayed", "request replayed")
		wantEvents(s.as("ann", "k"), 2, "do mismatch", "request refused mismatch")
		wantEvents(s.as("", "k"), 1, "request refused unknown-caller")
		wantEvents(s.as("ann"), 1, "request keyless")

		s.work = func(context.Context) error { return dedup.Final("declined", io.EOF) }
		wantEvents(s.as("ann", "final"), 1, "request ok", "do final")
		wantEvents(s.as("ann", "final"), 1, "do replayed", "request replayed")
	}, dedupgrpc.OptionalKey())
}
