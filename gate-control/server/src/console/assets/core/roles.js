// Which controls to offer. The control plane enforces the same rules.

/** @typedef {{name: string, role: string, under: ?string}} Identity */

/** @param {Identity} identity */
export function mayOperate({ role }) {
  return role === "admin" || role === "operator";
}

/** @param {Identity} identity */
export function mayOperateFleet(identity) {
  return mayOperate(identity) && !identity.under;
}

/** @param {Identity} identity */
export function mayDecide({ name, role }, { approver, backup, escalated }) {
  const isTheirs = !approver || approver === name || (escalated && backup === name);
  return role === "admin" || (role === "approver" && isTheirs);
}

/** @param {Identity} identity */
export function mayReassign(identity, approval) {
  return mayOperate(identity) || mayDecide(identity, approval);
}

export const mayWithdraw = mayReassign;

/** A confined token can stop the top of its tree, and cannot loosen it. */
export function mayLoosen(identity, grant) {
  return mayOperate(identity) && identity.under !== grant.name;
}
