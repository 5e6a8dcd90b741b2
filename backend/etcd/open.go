package etcd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/reach"
	"github.com/dedup/dedup/backend/internal/tlsparams"
)

func init() {
	backend.Register("etcd", open)
	backend.Register("etcd+tls", open, tlsparams.Names...)
}

func open(ctx context.Context, u *backend.URL) (backend.Store, error) {
	config, err := clientConfig(u)
	if err != nil {
		return nil, err
	}
	s, err := connect(ctx, config)
	if err == nil {
		return s, nil
	}
	if ctx.Err() != nil {
		err = fmt.Errorf("no answer; is there a quorum, and does the URL agree with the server about TLS? %w", errors.Join(ctx.Err(), err))
	}
	return nil, fmt.Errorf("etcd at %s: %w", strings.Join(config.Endpoints, ","), err)
}

func clientConfig(u *backend.URL) (config clientv3.Config, err error) {
	config = clientv3.Config{
		Logger: zap.NewNop(),
		// A member that has gone silent gets its share of the calls until this
		// notices. gRPC allows no shorter interval.
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 3 * time.Second,
		// After a long outage, gRPC would wait for up to two minutes to reconnect.
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		})},
	}
	if u.Path != "" {
		return config, fmt.Errorf("%w: %s:// takes no path; keys start with the namespace", backend.ErrInvalid, u.Scheme)
	}
	if (u.Username == "") != (u.Password == "") {
		return config, fmt.Errorf("%w: %s:// needs both a user and a password, or neither", backend.ErrInvalid, u.Scheme)
	}
	if u.Username != "" {
		config.DialOptions = append(config.DialOptions, grpc.WithChainUnaryInterceptor(newLogin(u.Username, u.Password).intercept))
	}
	if config.Endpoints, err = u.Addrs(2379); err == nil && u.Scheme == "etcd+tls" {
		config.TLS, err = tlsparams.Config(u.Params)
	}
	return config, err
}

func connect(ctx context.Context, config clientv3.Config) (*Store, error) {
	if err := reach.Any(ctx, config.Endpoints, config.TLS); err != nil {
		return nil, err
	}
	client, err := clientv3.New(config)
	if err != nil {
		return nil, err
	}
	s := New(client, Options{})
	s.owned = true
	// A user that is confined to its namespace is refused, which is an answer too.
	if _, err := s.read(ctx, "ping"); err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied) {
		_ = s.Close() // the first error is the one to report
		return nil, err
	}
	return s, nil
}
