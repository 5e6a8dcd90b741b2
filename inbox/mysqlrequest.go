package inbox

import (
	"context"
	"database/sql"
	"strings"
)

// A mysqlRequest gathers the statements that come before a query, so that all can share its round trip.
type mysqlRequest struct {
	tx         *sql.Tx
	joins      bool // the connection takes several statements at once
	statements []string
}

// firstRequest has the statements that must precede the work in a transaction from begin.
// A caller's transaction gets no such request. It may come from another pool, which takes only one statement at a time.
func (m *mysql) firstRequest(ctx context.Context, tx *sql.Tx) (mysqlRequest, error) {
	joins, err := m.canJoinStatements(ctx, tx)
	return mysqlRequest{tx: tx, joins: joins, statements: []string{changeSession(ctx), setSavepoint}}, err
}

// canJoinStatements asks the server once, since the driver does not expose its setting. A refusal leaves the transaction as it was.
func (m *mysql) canJoinStatements(ctx context.Context, tx *sql.Tx) (bool, error) {
	if known := m.joinsStatements.Load(); known != nil {
		return *known, nil
	}
	_, err := tx.ExecContext(ctx, `DO 0; DO 0`)
	if err != nil && mysqlNumberOf(err) == "" {
		return false, err
	}
	joins := err == nil
	m.joinsStatements.Store(&joins)
	return joins, nil
}

// add takes a statement that gives no rows.
func (r *mysqlRequest) add(statement string) { r.statements = append(r.statements, statement) }

// send runs the statements until one fails, and then query as [eachRow] does. It leaves the request empty.
func (r *mysqlRequest) send(ctx context.Context, query string, columns []any, see func()) error {
	statements := r.statements
	r.statements = nil
	if r.joins {
		return eachRow(ctx, r.tx, strings.Join(append(statements, query), "; "), columns, see)
	}
	for _, statement := range statements {
		if _, err := r.tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return eachRow(ctx, r.tx, query, columns, see)
}
