// CHECK-LABEL: @without_a_kernel
// CHECK-NEXT: return %arg0
!x = !torch.vtensor<[4],f32>
func.func @without_a_kernel(%fallback: !x, %x: !x) -> !x {
  %call = torch.constant.str "[\22mine::op\22, [\22x\22], {}]"
  %tensors = torch.prim.ListConstruct %x : (!x) -> !torch.list<vtensor>
  %r = torch.operator "anychip.custom"(%fallback, %tensors, %call) : (!x, !torch.list<vtensor>, !torch.str) -> !x
  return %r : !x
}

// -----
// CHECK-LABEL: @another_op
// CHECK: anychip.quick_gelu
!x = !torch.vtensor<[4],f32>
func.func @another_op(%x: !x) -> !x {
  %r = torch.operator "anychip.quick_gelu"(%x) : (!x) -> !x
  return %r : !x
}
