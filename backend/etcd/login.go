package etcd

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// A login signs in, and does so again when its token is no longer accepted.
//
// The client could do this, but it sends the old token along with the password.
// etcd 3.4.23 refuses that, so after a restart no call would ever succeed again.
type login struct {
	credentials *pb.AuthenticateRequest
	token       atomic.Pointer[string] // nil before the first sign-in; empty if the cluster needs none
	turn        chan struct{}          // one sign-in at a time, since each costs the server a bcrypt
}

func newLogin(user, password string) *login {
	return &login{credentials: &pb.AuthenticateRequest{Name: user, Password: password}, turn: make(chan struct{}, 1)}
}

func (l *login) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	send := func(token string) error {
		if token == "" {
			return invoke(ctx, method, request, reply, conn, opts...)
		}
		return invoke(metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token), method, request, reply, conn, opts...)
	}
	token := l.token.Load()
	if token != nil {
		if err := send(*token); !needsNewToken(rpctypes.Error(err)) {
			return err
		}
	}
	err := l.replace(ctx, token, func(answer *pb.AuthenticateResponse) error {
		return invoke(ctx, pb.Auth_Authenticate_FullMethodName, l.credentials, answer, conn, opts...)
	})
	if err != nil {
		return err
	}
	return send(*l.token.Load())
}

// replace signs in, unless another call has replaced stale meanwhile.
func (l *login) replace(ctx context.Context, stale *string, signIn func(*pb.AuthenticateResponse) error) error {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if l.token.Load() != stale {
		return nil
	}
	var answer pb.AuthenticateResponse
	if err := signIn(&answer); err != nil && !errors.Is(rpctypes.Error(err), rpctypes.ErrAuthNotEnabled) {
		return err
	}
	l.token.Store(&answer.Token)
	return nil
}

func needsNewToken(err error) bool {
	return errors.Is(err, rpctypes.ErrInvalidAuthToken) || errors.Is(err, rpctypes.ErrAuthOldRevision) || errors.Is(err, rpctypes.ErrUserEmpty)
}
