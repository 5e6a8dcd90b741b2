package dedupconnect_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

// Each test here runs the interceptor that one would write first, and ours. The first must fail, or the test proves nothing.

// obviousServer calls dedup.Do with the request's context and bytes.
func obviousServer(g *dedup.Guard, encoding proto.MarshalOptions) connect.Interceptor {
	return around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
		content, err := encoding.Marshal(req.Any().(proto.Message))
		if err != nil {
			return nil, err
		}
		result, err := dedup.Do(ctx, g, req.Header().Get("Idempotency-Key"), func(ctx context.Context) (string, error) {
			resp, err := next(ctx, req)
			if err != nil {
				return "", err
			}
			return resp.Any().(*wrapperspb.StringValue).GetValue(), nil
		}, dedup.Fingerprint(content), dedup.Wait(time.Minute))
		if err != nil {
			return nil, err
		}
		return connect.NewResponse(wrapperspb.String(result.Value)), nil
	})
}

func TestAClientThatHangsUpDoesNotCancelTheHandler(t *testing.T) {
	for _, isOurs := range []bool{false, true} {
		onEachWire(t, func(s *shop) {
			began, release := s.hold()
			// The handler goes on only when the server has seen the client go.
			s.outer = []connect.HandlerOption{connect.WithInterceptors(around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
				context.AfterFunc(ctx, release)
				return next(ctx, req)
			}))}
			want := "run 1 again"
			if isOurs {
				s.start(dedupconnect.Wait(time.Minute))
			} else {
				want = "run 2"
				work := s.work
				s.work = func(ctx context.Context, resp *response) error {
					if work(ctx, resp) == nil && s.runs.Load() == 1 {
						<-ctx.Done() // the cancellation is on its way from the request's context to this one
					}
					return ctx.Err()
				}
				s.startWith(obviousServer(s.guard, proto.MarshalOptions{Deterministic: true}))
			}
			ctx, hangUp := context.WithCancel(s.Context())
			go func() {
				<-began
				hangUp()
			}()
			if _, err := s.client(place).CallUnary(ctx, keyed("k")); !errors.Is(err, context.Canceled) {
				s.Errorf("the first call got %v", err)
			}
			s.want(s.call(keyed("k")), want)
		})
	}
}

func TestTheOrderOfAMapDoesNotCount(t *testing.T) {
	for _, isOurs := range []bool{false, true} {
		s := newShop(t)
		if isOurs {
			s.start()
		} else {
			s.startWith(obviousServer(s.guard, proto.MarshalOptions{}))
		}
		refused := 0
		for i := range 100 {
			s.call(keyed(fmt.Sprint(i)))
			if _, err := s.client(place).CallUnary(t.Context(), keyed(fmt.Sprint(i))); err != nil {
				refused++
			}
		}
		if (refused == 0) != isOurs {
			t.Errorf("ours is %t, and %d of 100 retries were refused", isOurs, refused)
		}
	}
}

func TestARequestThatIsSentTwiceIsTwoCalls(t *testing.T) {
	obviousClient := around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
		if req.Header().Get("Idempotency-Key") == "" {
			req.Header().Set("Idempotency-Key", rand.Text())
		}
		return next(ctx, req)
	})
	for want, interceptor := range map[string]connect.Interceptor{"run 1 again": obviousClient, "run 2": dedupconnect.NewClientInterceptor()} {
		onEachWire(t, func(s *shop) {
			s.clientOptions = []connect.ClientOption{connect.WithInterceptors(interceptor)}
			s.start()
			req := order()
			s.want(s.call(req), "run 1")
			s.want(s.call(req), want)
		})
	}
}
